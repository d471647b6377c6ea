//! Headless Chromium, driven over WebDriver on loopback.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt as _;
use std::process::Stdio;

use base64::Engine as _;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::{Child, Command};

use super::{Request, Seawall, eventually, within};

pub struct Browser {
    address: SocketAddr,
    session: String,
    driver: Child,
    _home: TempDir,
}

impl Browser {
    pub async fn open() -> Browser {
        let (mut command, home) = (std::process::Command::new("chromedriver"), tempfile::tempdir().unwrap());
        // In a group of its own, so that the browser ends with it.
        command.arg("--port=0").env("TMPDIR", home.path()).process_group(0).stdout(Stdio::piped());
        let mut driver = Command::from(command).spawn().expect("chromedriver, which tests/run installs");
        let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines();
        let port = loop {
            let line = within("chromedriver", lines.next_line()).await.unwrap().expect("chromedriver ended");
            if let Some((_, port)) = line.split_once("started successfully on port ") {
                break port.trim_end_matches('.').parse().unwrap();
            }
        };
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });

        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars";
        let mut args: Vec<String> = flags.split_whitespace().map(str::to_owned).collect();
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".to_owned());
        args.push(format!("--user-data-dir={}/profile", home.path().display()));
        args.extend(geteuid().is_root().then(|| "--no-sandbox".to_owned()));
        let mut browser =
            Browser { address: ([127, 0, 0, 1], port).into(), session: String::new(), driver, _home: home };
        let wanted = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    /// A WebDriver command.
    pub async fn post(&self, path: &str, body: Value) -> Value {
        let request = Request::new(self.address, "POST", &format!("/session{}{path}", self.session));
        let response = request.header("host", self.address).json(body).await;
        assert_eq!(response.status, 200, "{path}: {response:?}");
        response.json()["value"].take()
    }

    pub async fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params})).await
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Replaces a field's text. A `\n` submits its form.
    pub async fn type_in(&self, selector: &str, text: &str) {
        let found = self.post("/element", json!({"using": "css selector", "value": selector})).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/clear"), json!({})).await;
        self.post(&format!("/element/{id}/value"), json!({"text": text})).await;
    }

    /// Opens the dashboard in a window of this width.
    pub async fn visit(&self, seawall: &Seawall, width: u32) {
        self.resize(width).await;
        self.post("/url", json!({"url": format!("http://{}/", seawall.admin_address)})).await;
    }

    pub async fn resize(&self, width: u32) {
        let size = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size).await;
    }

    /// Empty unless the element is visible.
    pub async fn text(&self, selector: &str) -> String {
        let visible =
            format!("(it => it?.checkVisibility() ? it.textContent : '')(document.querySelector({selector:?}))");
        self.evaluate(&visible).await.as_str().unwrap().to_owned()
    }

    /// Waits until an element is visible and holds the text.
    pub async fn sees(&self, selector: &str, text: &str) {
        eventually(&format!("{text:?} in {selector}"), async || self.text(selector).await.contains(text)).await;
    }

    /// The whole page, as a PNG.
    pub async fn screenshot(&self) -> Vec<u8> {
        let size = self.devtools("Page.getLayoutMetrics", json!({})).await["cssContentSize"].take();
        let clip = json!({"x": 0, "y": 0, "width": size["width"], "height": size["height"], "scale": 1});
        let image = self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip})).await;
        base64::engine::general_purpose::STANDARD.decode(image["data"].as_str().unwrap()).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if let Some(group) = self.driver.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}
