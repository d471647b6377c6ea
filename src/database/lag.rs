//! How far a stream is behind, judged by its own events. Time is an argument.
//!
//! A commit bears the server's time, and that clock may be set to anything. So the quickest commit counts as having no
//! lag, and the others are measured against it.

use std::time::Duration;

use crate::base::time::Moment;

const SECOND: i64 = 1_000_000;

#[derive(Default)]
pub struct Lag {
    /// From the server's time of a commit to the local time of its arrival, in microseconds.
    least_delay: Option<i64>,
    last_delay: Option<i64>,
    lag: Duration,
    commit_since_keepalive: bool,
}

impl Lag {
    pub fn commit(&mut self, server_time: i64, now: Moment) -> Duration {
        let delay = now.0.saturating_sub(server_time);
        let least = self.least_delay.map_or(delay, |least| least.min(delay));
        // Some servers give only whole seconds.
        let rounding = if server_time % SECOND == 0 { SECOND } else { 0 };
        (self.least_delay, self.last_delay, self.commit_since_keepalive) = (Some(least), Some(delay), true);
        self.lag = Moment(delay).since(Moment(least.saturating_add(rounding)));
        self.lag
    }

    /// Keepalives also come in the middle of a backlog. Only two in a row show that there is none.
    pub fn keepalive(&mut self) -> Duration {
        if !std::mem::take(&mut self.commit_since_keepalive) {
            // This forgets a clock that has drifted or been set.
            (self.least_delay, self.lag) = (self.last_delay, Duration::ZERO);
        }
        self.lag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_is_lag_until_two_keepalives_follow_it() {
        let (mut lag, server) = (Lag::default(), 77 * SECOND + 1);
        assert_eq!(lag.commit(server, Moment(0)), Duration::ZERO);
        assert_eq!(lag.commit(server + SECOND, Moment(3 * SECOND)), Duration::from_secs(2));
        assert_eq!([lag.keepalive(), lag.keepalive()], [Duration::from_secs(2), Duration::ZERO]);
        // The server's clock had been set back.
        assert_eq!(lag.commit(server + 2 * SECOND, Moment(4 * SECOND)), Duration::ZERO);
    }

    #[test]
    fn rounding_to_seconds_is_no_lag() {
        let mut lag = Lag::default();
        lag.commit(5 * SECOND, Moment(0));
        assert_eq!(lag.commit(5 * SECOND, Moment(SECOND - 1)), Duration::ZERO);
        assert_eq!(lag.commit(5 * SECOND, Moment(3 * SECOND)), Duration::from_secs(2));
    }
}
