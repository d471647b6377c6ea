//! A read on a route with `shared_by`. `keys` finds whose entry it reads, for which `logins` checks its caller.
//! A fill is shared once `confirm` allows it. `trial` and `spot_check` test the route's claim.

pub mod confirm;
pub mod keys;
pub mod logins;
pub mod spot_check;
pub mod trial;
