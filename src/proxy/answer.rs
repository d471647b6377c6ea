//! A response, with what the proxy has to say about it.

use http::{Response, StatusCode};

use crate::cache::outcome::Outcome;
use crate::cache::respond::add_cache_status;
use crate::cache::storing::is_null;
use crate::config;
use crate::message::body::Body;
use crate::message::problem::{Problem, Refuser};

pub struct Answer {
    pub response: Response<Body>,
    pub outcome: Outcome,
    pub existence: Existence,
}

/// What an answer proves about the row that was asked for. The gate learns from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existence {
    Present,
    Absent,
    Unknown,
}

impl Existence {
    pub fn of(status: StatusCode, is_null: bool) -> Existence {
        if is_null {
            Existence::Absent
        } else if status.is_success() {
            Existence::Present
        } else {
            Existence::Unknown
        }
    }

    /// A 200 whose body the route's rules have not read may be a null or an error.
    pub fn by_status(rules: &config::RouteSettings, status: StatusCode) -> Existence {
        if status.is_success() && rules.has_json_rules() {
            return Existence::Unknown;
        }
        Existence::of(status, is_null(status))
    }
}

impl Answer {
    pub fn new(response: Response<Body>, outcome: Outcome) -> Answer {
        Answer { response, outcome, existence: Existence::Unknown }
    }

    pub fn problem(problem: &Problem) -> Answer {
        Answer::new(problem.response(), Outcome::Refused(problem.refuser))
    }

    pub fn of_gate(response: Response<Body>) -> Answer {
        Answer::new(response, Outcome::Refused(Some(Refuser::Gate)))
    }

    pub fn into_response(mut self) -> Response<Body> {
        add_cache_status(self.response.headers_mut(), self.outcome);
        self.response
    }
}
