//! Work that must end whether or not its client stays.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;

/// hyper drops a handler when its client leaves. This runs in the handler, and becomes a task only then.
pub struct ToTheEnd<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

pub fn to_the_end<F: Future<Output: Send> + Send + 'static>(work: impl FnOnce() -> F) -> ToTheEnd<F> {
    ToTheEnd(Some(boxed(work)))
}

impl<F: Future<Output: Send> + Send + 'static> Future for ToTheEnd<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<F::Output> {
        // Taken out meanwhile, so that work that panics is not resumed.
        let Some(mut work) = self.0.take() else { return Poll::Pending };
        let polled = work.as_mut().poll(cx);
        self.0 = polled.is_pending().then_some(work);
        polled
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for ToTheEnd<F> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async { drop(work.await) });
        }
    }
}

/// `Box::pin` would make the future on the stack, and then copy all of it.
#[inline(always)]
pub fn boxed<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
