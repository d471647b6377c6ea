//! The table.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(100);

pub struct Row {
    pub storm: &'static str,
    pub through: &'static str,
    pub latencies: Vec<Duration>,
    /// When each database call arrived, in order.
    pub queries: Vec<Instant>,
}

impl Row {
    fn peak(&self) -> usize {
        let within_window = |(index, first)| self.queries[index..].partition_point(|at| *at < first + WINDOW);
        self.queries.iter().copied().enumerate().map(within_window).max().unwrap_or(0)
    }
}

pub fn print(rows: Vec<Row>) {
    let line = |[storm, through, answered, calls, peak, median, p99]: [&str; 7]| {
        println!("{storm:<12} {through:<19} {answered:>8} {calls:>9} {peak:>14} {median:>9} {p99:>9}");
    };
    println!();
    line(["storm", "through", "answered", "DB calls", "peak in 100 ms", "median", "p99"]);
    let mut previous = "";
    for mut row in rows {
        row.latencies.sort_unstable();
        let [answered, calls, peak] = [row.latencies.len(), row.queries.len(), row.peak()].map(|n| n.to_string());
        let [median, p99] = [50, 99].map(|percent| {
            let latency = row.latencies.get(row.latencies.len() * percent / 100);
            latency.map_or("-".into(), |latency| format!("{:.1} ms", latency.as_secs_f64() * 1000.0))
        });
        let storm = if row.storm == previous { "" } else { row.storm };
        line([storm, row.through, &answered, &calls, &peak, &median, &p99]);
        previous = row.storm;
    }
}
