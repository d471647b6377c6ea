//! Arguments, signals, exit codes and subcommands.

mod arguments;
mod check;
mod client;
mod config_watch;
mod explain;
mod logging;
mod output;

use std::process::ExitCode;

use clap::{CommandFactory as _, Parser as _};
use http::Method;
use tokio::signal::unix::{SignalKind, signal};

use self::arguments::{Arguments, Command, PurgeArguments};
use self::config_watch::ConfigWatcher;
use self::output::{Exit, print};
use crate::app::App;
use crate::config;
use crate::message::body::Body;
use crate::proxy::background::report_shadow;
use crate::proxy::purge::Purge;

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let result = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Exit::failure);
    let result = result.and_then(|runtime| {
        let result = runtime.block_on(run(arguments));
        // A gate may be in the middle of a long load.
        runtime.shutdown_background();
        result
    });
    let Err(exit) = result else { return ExitCode::SUCCESS };
    eprintln!("seawall: {}", exit.message);
    ExitCode::from(exit.code)
}

async fn run(arguments: Arguments) -> Result<(), Exit> {
    let overrides = arguments.overrides();
    match arguments.command {
        None => serve(&arguments).await,
        Some(Command::Check { file, connect, .. }) => {
            check::run(file.or(arguments.config).as_deref(), &overrides, connect).await
        }
        Some(Command::Explain(arguments)) => explain::run(arguments).await,
        Some(Command::Purge(PurgeArguments { path, prefix, tag, all, soft, admin })) => {
            let purge = Purge { paths: path, prefixes: prefix, tags: tag, all, soft };
            let reply =
                client::call(&admin, Method::POST, "/purge", serde_json::json!(purge).to_string().into()).await?;
            if reply["fleet"] == false {
                return print("purged on only this instance so far: the others follow when Redis is back in reach\n");
            }
            print("purged\n")
        }
        Some(Command::Health { live, admin }) => {
            let (path, state) = if live { ("/healthz", "up") } else { ("/readyz", "ready") };
            client::call(&admin, Method::GET, path, Body::empty()).await?;
            print(format!("{state}\n"))
        }
        Some(Command::Drain(admin)) => {
            client::call(&admin, Method::POST, "/drain", Body::empty()).await?;
            print("draining\n")
        }
        Some(Command::Schema) => print(format!("{:#}\n", config::schema())),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "seawall", &mut script);
            print(script)
        }
    }
}

async fn serve(arguments: &Arguments) -> Result<(), Exit> {
    let hangup = signal(SignalKind::hangup()).map_err(Exit::failure)?;
    let (watcher, config) =
        ConfigWatcher::load(arguments.config.clone(), arguments.overrides()).map_err(config::Error::for_start)?;
    let _logs = logging::start().map_err(Exit::failure)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(Exit::failure)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Exit::failure)?;
    let app = App::start(config).map_err(Exit::failure)?;
    tokio::select! {
        _ = async { tokio::join!(watcher.follow(&app, hangup), app.leave_when_asked()) } => {}
        _ = terminate.recv() => tracing::info!("draining"),
        _ = interrupt.recv() => {
            report_shadow(app.proxy);
            return Ok(());
        }
    }
    tokio::select! {
        () = app.drain() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}
