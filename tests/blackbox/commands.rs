//! The commands that help to run seawall, and the defaults that follow its container.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tokio::net::TcpSocket;

use crate::harness::*;

#[tokio::test]
async fn health_tells_ready_from_merely_up() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok("1\n2\n"))).await;
    let fragment = "admin.token = 'secret'\nroute = [{ path = '/shops/{id}', shared = true, gate.source = '/ids' }]";
    let seawall = Launch::config(&upstream.url(), fragment).listening().await;
    let admin = seawall.admin_address.to_string();
    let (code, printed) = run(&["health", "--admin", &admin]).await;
    assert!(code == 1 && printed.contains("still starting"), "{code}: {printed}");
    assert_eq!(run(&["health", "--live", "--admin", &admin]).await, (0, "up\n".to_owned()));
    held.open();
    eventually("health to pass", async || run(&["health", "--admin", &admin]).await == (0, "ready\n".to_owned())).await;

    let file = seawall.directory.path().join("other.toml");
    std::fs::write(&file, format!("admin.listen = ':{}'", seawall.admin_address.port())).unwrap();
    let mut by_variable = tokio::process::Command::from(command());
    assert_eq!(by_variable.env("SEAWALL_CONFIG", file).arg("health").output().await.unwrap().stdout, b"ready\n");
}

#[tokio::test]
async fn health_fails_where_nothing_listens() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    let (code, printed) = run(&["health", "--admin", &address]).await;
    assert!(code == 1 && printed.contains(&address), "{code}: {printed}");
}

#[tokio::test]
async fn a_reader_that_has_left_fails_no_command() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "").await;
    let (file, admin) = (seawall.directory.path().join("other.toml"), seawall.admin_address.to_string());
    std::fs::write(&file, format!("upstream.url = '{}'", upstream.url())).unwrap();
    for args in [&["check", file.to_str().unwrap()][..], &["purge", "--all", "--admin", &admin], &["schema"]] {
        let (_, closed) = std::io::pipe().unwrap();
        let status = tokio::process::Command::from(command()).args(args).stdout(closed).status().await.unwrap();
        assert_eq!(status.code(), Some(0), "{args:?}");
    }
}

#[tokio::test]
async fn completions_name_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (code, script) = run(&["completions", shell]).await;
        assert!(code == 0 && script.contains("purge") && script.contains("force-ttl"), "{shell}: {script}");
    }
    let (_, script) = run(&["completions", "bash"]).await;
    let complete = "COMP_WORDS=(seawall hea); COMP_CWORD=1; _seawall seawall hea seawall; echo $COMPREPLY";
    let output = Command::new("bash").args(["-c", &format!("{script}\n{complete}")]).output().unwrap();
    assert_eq!(output.stdout, b"health\n");
    let (code, printed) = run(&["completions", "dos"]).await;
    assert!(code == 2 && printed.contains("bash"), "{printed}");
}

#[tokio::test]
async fn every_example_in_the_help_is_a_valid_command_line() {
    let (code, help) = run(&["--help"]).await;
    let examples: Vec<&str> = help.lines().filter_map(|line| line.strip_prefix("  seawall ")).collect();
    assert!(code == 0 && examples.len() >= 5, "{help}");
    for example in examples {
        let line = example.split("  ").next().unwrap().split(" >").next().unwrap();
        // An unknown word is refused before `--help` is reached.
        let (code, printed) = run(&line.split(' ').chain(["--help"]).collect::<Vec<_>>()).await;
        assert_eq!(code, 0, "{line}: {printed}");
    }
}

/// The files of `config/` and `deploy/`, by name.
fn shipped_files() -> Vec<(String, String)> {
    let at = |name: &str| Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    let folders = ["config", "config/recipes", "deploy", "deploy/compose/config"];
    let paths = folders.iter().flat_map(|name| std::fs::read_dir(at(name)).unwrap()).map(|entry| entry.unwrap().path());
    let toml = paths.filter(|path| path.extension().is_some_and(|extension| extension == "toml"));
    let manifest = std::fs::read_to_string(at("deploy/kubernetes/shop-api.yaml")).unwrap();
    let in_manifest = manifest.split("seawall.toml: |").nth(1).unwrap().split("---").next().unwrap();
    let files = toml.map(|path| (path.display().to_string(), std::fs::read_to_string(path).unwrap()));
    files.chain([("the ConfigMap".to_owned(), in_manifest.to_owned())]).collect()
}

#[test]
fn every_recipe_and_deployment_passes_check() {
    let files = shipped_files();
    assert!(files.len() >= 13);
    let variables = [
        ("UPSTREAM_URL", "http://app:3000"),
        ("REDIS_URL", "redis://redis"),
        ("DATABASE_URL", "postgres://seawall@postgres/app"),
        ("ADMIN_TOKEN", "a"),
    ];
    for (name, text) in files {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let output = command().envs(variables).arg("check").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Judges by the keywords that the schema uses, apart from ranges.
fn fits(value: &Value, schema: &Value) -> bool {
    let list =
        |key: &str| schema[key].as_array().cloned().unwrap_or_else(|| schema.get(key).into_iter().cloned().collect());
    let is = |kind: &str| list("type").is_empty() || list("type").contains(&kind.into());
    match value {
        _ if schema == false => false,
        Value::Bool(_) => is("boolean"),
        Value::Number(number) => is("number") || (is("integer") && !number.is_f64()),
        Value::String(text) => {
            is("string") && regex::Regex::new(schema["pattern"].as_str().unwrap_or("")).unwrap().is_match(text)
        }
        Value::Array(items) => is("array") && items.iter().all(|item| fits(item, &schema["items"])),
        Value::Object(table) => {
            let of = |key| schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
            is("object")
                && list("required").iter().all(|key| table.contains_key(key.as_str().unwrap()))
                && table.iter().all(|(key, value)| fits(value, of(key)))
        }
        Value::Null => false,
    }
}

#[tokio::test]
async fn the_schema_takes_every_shipped_file_and_refuses_mistakes() {
    let (code, printed) = run(&["schema"]).await;
    assert_eq!(code, 0, "{printed}");
    let schema: Value = serde_json::from_str(&printed).unwrap();
    let takes = |text: &str| fits(&toml::from_str(text).unwrap(), &schema);
    for (name, text) in shipped_files() {
        assert!(takes(&text), "{name}");
    }
    assert!(takes("workers = '${WORKERS}'"));
    for keys in ["tll = '5m'", "ttl = 5", "ttl = '5'", "shared = 'yes'", "tags = 'a'", "limit = {}", "gate.x = 1"] {
        assert!(!takes(&format!("[[route]]\npath = '/'\n{keys}")), "{keys}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn one_allowed_cpu_means_few_threads_and_little_memory() {
    let field = |process: &str, name: &str| -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        value.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
    };
    let upstream = Upstream::answering(obliging).await;
    let launch = Launch::flags(&upstream.url()).args(&["--ttl", "5m"]);
    let cpu = field("self", "Cpus_allowed_list:") as usize;
    // A child takes the CPUs of the thread that starts it.
    let confined = std::thread::spawn(move || {
        let mut only = rustix::thread::CpuSet::new();
        only.set(cpu);
        rustix::thread::sched_setaffinity(None, &only).unwrap();
        launch.spawn()
    });
    let seawall = confined.join().unwrap();
    let line: serde_json::Value = serde_json::from_str(&seawall.wait_for_log("\"workers\"").await).unwrap();
    assert_eq!(line["workers"], 1);
    let request = Request::new(line["address"].as_str().unwrap().parse().unwrap(), "GET", "/shops/1");
    repeat_until(request, Response::is_hit).await;
    let [threads, kibibytes] = ["Threads:", "RssAnon:"].map(|name| field(&seawall.pid().to_string(), name));
    assert!(threads <= 6 && kibibytes < 32 << 10, "{threads} threads, {kibibytes} KiB");
}

#[tokio::test]
async fn check_takes_the_flags_of_a_run_and_refuses_a_hidden_route() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let name = file.path().to_str().unwrap();
    std::fs::write(&file, "[[route]]\npath = '/search'\nmethods = ['POST']\n").unwrap();
    let flags = ["--upstream", "http://127.0.0.1:3000", "--ttl", "30s"];
    for arguments in [[&["check", name][..], &flags].concat(), [&flags[..], &["check", name]].concat()] {
        let (code, printed) = run(&arguments).await;
        assert!(code == 0 && printed.contains("routes 2"), "{code}: {printed}");
    }

    let hidden =
        "route = [{ path = '/search', methods = ['POST'] }]\nwrite = [{ path = '/search', methods = ['POST'] }]";
    std::fs::write(&file, hidden).unwrap();
    let (code, printed) = run(&[&["check", name][..], &flags].concat()).await;
    assert!(code == 2 && printed.contains("/search can never match"), "{code}: {printed}");
    let upstream = Upstream::answering(obliging).await;
    assert_eq!(Seawall::start(&upstream, hidden).await.request("POST", "/search").await.status, 200);
}
