//! Files, flags and variables, as the binary reads them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Launch, Reply, Upstream, run};

const UPSTREAM: &str = "[upstream]\nurl = 'http://127.0.0.1:3000'\n";

fn files(directory: &str, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

/// Runs `seawall check seawall.toml` with every variable that the text needs set to `value`.
fn check(text: impl AsRef<[u8]>, value: &str) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("seawall.toml"), &text).unwrap();
    let text = String::from_utf8_lossy(text.as_ref());
    let variable = regex::Regex::new(r"\$\{(\w+)\}").unwrap();
    let value_of = |name: &str| if name == "DATABASE_URL" { "postgres://app@127.0.0.1/app" } else { value };
    let variables = variable.captures_iter(&text).map(|found| (found[1].to_owned(), value_of(&found[1])));
    let mut command = crate::harness::command();
    let output = command.current_dir(&directory).envs(variables).args(["check", "seawall.toml"]).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn every_shipped_file_passes() {
    let shipped = files("config", "toml");
    assert!(shipped.len() >= 2);
    for file in shipped {
        let (code, printed) = run(&["check", file.to_str().unwrap()]).await;
        assert_eq!(code, 0, "{printed}");
    }
}

#[test]
fn every_toml_block_in_the_docs_passes() {
    let mut blocks = 0;
    for page in [files("docs", "md"), files(".", "md")].concat() {
        for block in fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            let block = block.split("```").next().unwrap();
            // After the fragment, whose first keys may belong to the top level.
            let upstream = if block.contains("[upstream]") { "" } else { UPSTREAM };
            let (code, printed) = check(format!("{block}{upstream}"), "example");
            assert_eq!(code, 0, "{}: {printed}", page.display());
            blocks += 1;
        }
    }
    assert!(blocks >= 3);
}

#[test]
fn a_mistake_names_the_file_the_line_and_a_fix() {
    let (code, printed) = check(format!("{UPSTREAM}\n[[route]]\npath = '/'\ntll = \"5m\"\n"), "");
    assert_eq!(code, 2);
    assert!(
        printed.contains("seawall.toml:6: unknown key `tll`; did you mean `ttl`?\n  6 | tll = \"5m\""),
        "{printed}"
    );
}

#[test]
fn no_message_repeats_a_variable() {
    let lines = [
        "workers = '${SECRET}'",
        "cache = '${SECRET}'",
        "cache.session_cookies = '${SECRET}'",
        "route = [{ path = '/a/{${SECRET}/b' }]",
        "route = [{ path = '/', ttl = '${SECRET}' }]",
        "route = [{ path = '/', null_when = '@.a == ${SECRET}' }]",
        "route = [{ path = '/', tags = ['{${SECRET}}'] }]",
        "route = [{ path = '/', methods = ['${SECRET}'] }]",
        "route = [{ path = '/', gate.pattern = '(${SECRET}' }]",
        "route = [{ path = '/', gate.source = 'https://ann:${SECRET}@ids' }]",
    ];
    for line in lines {
        for secret in ["hunter2", "a/hunter2:b", "a`hunter2"] {
            let (code, printed) = check(format!("{line}\n{UPSTREAM}"), secret);
            assert!(code == 2 && printed.contains(line) && !printed.to_lowercase().contains("hunter2"), "{printed}");
        }
    }
}

#[tokio::test]
async fn a_failed_start_quotes_no_line_that_looks_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (line, is_quoted) in [
        ("admin.token = hunter2", false),
        ("redis.url = 'redis://:hunter2@127.0.0.1:1", false),
        ("warm = [{ headers = { X-Api-Key = 'hunter2' } }]", false),
        ("listen = hunter2", true),
    ] {
        fs::write(&file, format!("{line}\n{UPSTREAM}")).unwrap();
        let (code, printed) = run(&["--config", file.path().to_str().unwrap()]).await;
        assert_eq!((code, printed.contains(":1: "), printed.contains("hunter2")), (2, true, is_quoted), "{printed}");
    }
}

#[tokio::test]
async fn a_file_that_is_no_configuration_is_refused() {
    let (code, printed) = run(&["--config", "missing.toml"]).await;
    assert!(code == 2 && printed.contains("missing.toml: cannot be read"), "{printed}");
    for (bytes, cause) in [(b"\xff\xfe[\0".to_vec(), "UTF-8"), (vec![b'\n'; 2 << 20], "1 MiB"), (vec![], "no upstream")]
    {
        let (code, printed) = check(bytes, "");
        assert!(code == 2 && printed.contains(cause), "{printed}");
    }
}

#[tokio::test]
async fn a_bad_flag_is_named() {
    for (flags, advice) in [
        ("--ttl 30s", "pass --upstream URL"),
        ("--upstream localhost:3000", "--upstream: the URL must start with http://"),
        ("--upstream http://127.0.0.1:3000 --ttl 30", "--ttl: `30` has no unit"),
        ("--upstream http://127.0.0.1:3000 --force-ttl", "--force-ttl: there is no lifetime"),
        ("--upstream http://127.0.0.1:3000 --listen 8080", "--listen: a port needs a host"),
        ("--upstream http://127.0.0.1:3000 --admin nine", "--admin: `nine` is not an address"),
    ] {
        let (code, printed) = run(&flags.split(' ').collect::<Vec<_>>()).await;
        assert!(code == 2 && printed.contains(advice), "{flags}: {printed}");
    }
}

#[tokio::test]
async fn variables_and_flags_both_reach_the_running_proxy() {
    let upstream = Upstream::answering(|call| Reply::ok(call.target)).await;
    let fragment = "workers = '${WORKERS}'\nroute = [{ path = '/{*all}', ttl = '0s' }]";
    let launch = Launch::config("${API}", fragment).env("API", &upstream.url()).env("WORKERS", "1");
    let seawall = launch.args(&["--ttl", "5m"]).start().await;
    assert!(seawall.get("/shops/1").await.was_stored());
    assert!(seawall.get("/shops/1").await.is_hit());
}
