//! From a request to its route, its key and its tags.

pub mod credentials;
pub mod key;
pub mod matching;
pub mod omissions;
pub mod request;
pub mod tags;
pub mod tree;
mod wildcard;
