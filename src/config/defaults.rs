//! The values of keys that the file leaves out. serde needs a function for each.

use std::time::Duration;

use http::Method;

use super::address::Address;
use super::values::Rate;

pub const DEFAULT_SETTLE: Duration = Duration::from_secs(1);

#[rustfmt::skip]
pub const ANALYTICS_COOKIES: [&str; 22] = [
    "_ga", "_ga_*", "_gid", "_gat", "_gat_*", "_gac_*", "_gcl_*", "__utm*", "__gads", "__gpi", "_fbp", "_fbc",
    "_hj*", "_clck", "_clsk", "_uetsid", "_uetvid", "_pk_id*", "_pk_ses*", "_ttp", "_pin_unauth", "_dd_s",
];
#[rustfmt::skip]
pub const CREDENTIAL_HEADERS: [&str; 10] = [
    "x-api-key", "api-key", "apikey", "x-auth-token", "x-access-token", "x-session-token", "private-token",
    "x-csrf-token", "x-csrftoken", "x-xsrf-token",
];

pub fn listen() -> Address {
    Address::Tcp(([127, 0, 0, 1], 8080).into())
}

pub fn admin() -> Address {
    Address::Tcp(([127, 0, 0, 1], 9901).into())
}

pub fn read_methods() -> Vec<Method> {
    vec![Method::GET]
}

pub fn max_fills() -> usize {
    256
}

pub fn jitter() -> f64 {
    0.2
}

pub fn false_positive_rate() -> f64 {
    0.001
}

pub fn verify() -> Rate {
    Rate { count: 10, per: Duration::from_secs(1) }
}

pub fn settle() -> Duration {
    DEFAULT_SETTLE
}

pub fn seconds<const COUNT: u64>() -> Duration {
    Duration::from_secs(COUNT)
}

pub fn yes() -> bool {
    true
}

pub fn millis<const COUNT: u64>() -> Duration {
    Duration::from_millis(COUNT)
}

pub fn publication() -> String {
    "seawall".to_owned()
}
