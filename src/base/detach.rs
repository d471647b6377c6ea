//! Work that must run to completion even if its client disconnects.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;

/// The memory of an abandoned request: its task and its head.
pub const ABANDONED_WEIGHT: usize = 16 << 10;

/// hyper drops a handler when its client disconnects. This future runs inside the handler, and is spawned only then.
pub struct RunToCompletion<F: Future<Output: Send> + Send + 'static, P: DisconnectPolicy> {
    work: Option<Pin<Box<F>>>,
    policy: P,
}

/// Decides whether work goes on once its client has left, and counts it meanwhile.
pub trait DisconnectPolicy: Unpin {
    /// Returns a guard that the work holds until it ends, or `None` to cancel the work.
    fn client_left(&self) -> Option<impl Send + 'static>;
}

pub fn run_to_completion<F, P: DisconnectPolicy>(policy: P, work: impl FnOnce() -> F) -> RunToCompletion<F, P>
where
    F: Future<Output: Send> + Send + 'static,
{
    RunToCompletion { work: Some(boxed(work)), policy }
}

impl<F: Future<Output: Send> + Send + 'static, P: DisconnectPolicy> Future for RunToCompletion<F, P> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<F::Output> {
        // Taken out while it is polled, so that work that panics is not resumed.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let polled = work.as_mut().poll(cx);
        self.work = polled.is_pending().then_some(work);
        polled
    }
}

impl<F: Future<Output: Send> + Send + 'static, P: DisconnectPolicy> Drop for RunToCompletion<F, P> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && let Ok(runtime) = Handle::try_current()
            && let Some(guard) = self.policy.client_left()
        {
            runtime.spawn(async { drop((work.await, guard)) });
        }
    }
}

/// `Box::pin` would make the future on the stack, and then copy all of it.
#[inline(always)]
pub fn boxed<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
