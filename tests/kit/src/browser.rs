//! ChromeDriver, through which a test steers headless Chromium.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, geteuid, kill_process_group};

use crate::port::{ATTEMPTS, Port};
use crate::process::Process;

/// Dropping it ends the driver and its browsers.
#[derive(Debug)]
pub struct ChromeDriver {
    process: Process,
    port: Port,
}

impl ChromeDriver {
    /// Starts `chromedriver` from `PATH`.
    pub fn start() -> Self {
        let start = |_| {
            let (port, mut command) = (Port::claim(), Command::new("chromedriver"));
            command.process_group(0).arg(format!("--port={}", port.addr().port()));
            let process = Process::start(&mut command, "", &["started successfully"]).ok()?;
            Some(Self { process, port })
        };
        (0..ATTEMPTS).find_map(start).expect("no free loopback port")
    }

    /// Where it takes WebDriver's commands.
    pub fn url(&self) -> String {
        format!("http://{}", self.port.addr())
    }

    /// The arguments for a browser that resolves no name, and so reaches only the addresses that a test gives it.
    pub fn browser_args() -> Vec<&'static str> {
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium does not start as root with its sandbox.
        args.extend(geteuid().is_root().then_some("--no-sandbox"));
        args
    }
}

impl Drop for ChromeDriver {
    fn drop(&mut self) {
        // An error means that all have already ended.
        let _ = kill_process_group(self.process.pid(), Signal::KILL);
    }
}
