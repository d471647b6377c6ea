//! From a request to its route, its key and its tags.

pub mod key;
pub mod request;
pub mod tags;
pub mod tree;
