//! Runs storms against a sample shop API, directly and through seawall, and prints what its database felt.
//!
//!     cargo run --example demo

mod load;
mod report;
mod sale;
mod shop;
mod storms;

use std::collections::BTreeMap;
use std::io::{IsTerminal as _, Write as _};
use std::net::SocketAddr;
use std::time::Duration;

use report::Row;
use seawall::app::App;
use seawall::config::{self, Address};
use shop::Shop;
use storms::{STORMS, Storm};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RUN: Duration = Duration::from_secs(4);
const REQUESTS_A_SECOND: u32 = 4000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let shop = Shop::start().await?;
    println!(
        "A shop API is on http://{}. Its database has {} connections; a row takes {:?} and the ranking {:?}.",
        shop.address,
        shop::CONNECTIONS,
        shop::ROW_QUERY,
        shop::RANKING_QUERY
    );
    println!("In each run, {} clients send up to {REQUESTS_A_SECOND} requests a second for {RUN:?}.", load::CLIENTS);

    // Requests are counted for the whole process, so this instance's dashboard charts every run.
    let routes: String = STORMS.iter().filter_map(|storm| storm.configurations.last()).map(|(_, it)| *it).collect();
    let (lasting, address) = start_seawall(&shop, &format!("admin.listen = '127.0.0.1:0'\n{routes}")).await?;
    let admin = lasting.admin_address.as_ref().ok_or("seawall has no admin listener")?;
    println!("Watch it on the dashboard: http://{admin}/");

    let mut rows = Vec::new();
    for storm in &STORMS {
        println!("\n{}: {}", storm.name, storm.story);
        rows.push(measure(storm, &shop, "direct", shop.address).await?);
        for (label, routes) in storm.configurations {
            let (_app, address) = start_seawall(&shop, routes).await?;
            rows.push(measure(storm, &shop, label, address).await?);
        }
    }
    report::print(rows);
    sale::run(&shop).await?;

    if std::io::stdout().is_terminal() { stay_up(address, admin).await } else { Ok(()) }
}

async fn measure(storm: &Storm, shop: &Shop, through: &'static str, address: SocketAddr) -> Result<Row> {
    print!("  {through} ... ");
    std::io::stdout().flush()?;
    load::send(address, storm.ask, storm.warm_up, Duration::ZERO, RUN).await?;
    shop.take_queries();
    let count = RUN.as_secs() * u64::from(REQUESTS_A_SECOND);
    let answers = load::send(address, storm.ask, count, Duration::from_secs(1) / REQUESTS_A_SECOND, RUN).await?;
    let queries = shop.take_queries();
    let mut statuses = BTreeMap::new();
    for (status, _) in &answers {
        *statuses.entry(status).or_insert(0) += 1;
    }
    let statuses: Vec<String> = statuses.iter().map(|(status, count)| format!("{status}: {count}")).collect();
    println!("{} answers ({}), {} database calls", answers.len(), statuses.join(", "), queries.len());
    let latencies = answers.iter().map(|(_, latency)| *latency).collect();
    Ok(Row { storm: storm.name, through, latencies, queries })
}

/// Returns once it is ready.
async fn start_seawall(shop: &Shop, routes: &str) -> Result<(App, SocketAddr)> {
    let file = format!("listen = '127.0.0.1:0'\nworkers = 1\nupstream.url = 'http://{}'\n{routes}", shop.address);
    let app = App::start(config::parse(&file)?)?;
    app.ready().await;
    let Address::Tcp(address) = app.address else { return Err("seawall is not on a TCP port".into()) };
    Ok((app, address))
}

async fn stay_up(address: SocketAddr, admin: &Address) -> Result<()> {
    println!(
        "
seawall is still running. Try these, and watch Cache-Status:

  curl -i http://{address}/shops/7           # twice: stored, then a hit
  curl -i -X PUT http://{address}/shops/7    # a write: the next read is fetched again
  curl -i http://{address}/shops/99999       # twice: a 404 is cached too
  curl -s -o /dev/null -w '%header{{proxy-status}}\\n' 'http://{address}/shops/[20001-20040]'   # a flood: the gate answers

Its dashboard is at http://{admin}/ until Ctrl-C stops it."
    );
    std::future::pending().await
}
