//! The scenarios. Each runs against the shop directly, then through seawall with each of its configurations.

use crate::load::Ask;
use crate::shop::ROWS;

pub struct Storm {
    pub name: &'static str,
    pub story: &'static str,
    /// A label and its routes. The last is the one to use.
    pub configurations: &'static [(&'static str, &'static str)],
    /// How many requests are sent, all at once, before measuring starts.
    pub warm_up: u64,
    pub ask: fn(number: u64) -> Ask,
}

const PRODUCTS: u64 = 200;

pub const STORMS: [Storm; 3] = [
    Storm {
        name: "Unknown ids",
        story: "nineteen requests in twenty ask for a shop that does not exist, never the same one",
        configurations: &[
            // The gate does not know that its list is whole, so it says 429: try again.
            (
                "seawall",
                r#"
                [[route]]
                path = "/shops/{id}"
                ttl = "5m"
                shared = true
                gate = { source = "/shop-ids", ids = "$[*]" }
                "#,
            ),
            // Here it does, and says 404.
            (
                "seawall, complete",
                r#"
                [[route]]
                path = "/shops/{id}"
                ttl = "5m"
                shared = true
                gate = { source = "/shop-ids", ids = "$[*]", complete = true }
                "#,
            ),
        ],
        warm_up: 0,
        ask: |number| match number % 20 {
            0 => Ask::get(format!("/shops/{}", 1 + number / 20 % 50), 200),
            _ => Ask::get_any(format!("/shops/{}", ROWS + number), &[404, 429]),
        },
    },
    Storm {
        name: "Hot key",
        story: "everyone reads one slow ranking, which starts cold and expires every second",
        configurations: &[(
            "seawall",
            r#"
            [[route]]
            path = "/ranking"
            ttl = "1s"
            "#,
        )],
        warm_up: 0,
        ask: |_| Ask::get("/ranking".into(), 200),
    },
    Storm {
        name: "Mass expiry",
        story: "200 busy products were cached in the same moment, with the same lifetime",
        configurations: &[
            (
                "seawall, no jitter",
                r#"
                [[route]]
                path = "/products/{id}"
                ttl = "3s"
                jitter = 0.0
                "#,
            ),
            (
                "seawall",
                r#"
                [[route]]
                path = "/products/{id}"
                ttl = "3s"
                "#,
            ),
        ],
        warm_up: PRODUCTS,
        ask: |number| Ask::get(format!("/products/{}", 1 + number % PRODUCTS), 200),
    },
];
