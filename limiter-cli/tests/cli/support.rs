//! Runs the program.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

pub(crate) struct Exit {
    pub(crate) is_success: bool,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Exit {
    #[track_caller]
    pub(crate) fn text(self) -> String {
        assert!(self.is_success, "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_fails_with(self, cause: &str) {
        assert!(!self.is_success && self.stderr.contains(cause), "{}{}", self.stdout, self.stderr);
    }
}

pub(crate) fn run_with(args: &[&str], env: &[(&str, &str)], input: &[u8]) -> Exit {
    let mut command = Command::new(env!("CARGO_BIN_EXE_limiter"));
    command.args(args).env_remove("LIMITER_TOKEN").envs(env.iter().copied());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let (output, text) =
        (child.wait_with_output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    Exit {
        is_success: output.status.success(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

pub(crate) fn run(args: &[&str]) -> Exit {
    run_with(args, &[], b"")
}

pub(crate) struct File(NamedTempFile);

impl File {
    pub(crate) fn new(content: impl AsRef<[u8]>) -> Self {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        Self(file)
    }

    pub(crate) fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}
