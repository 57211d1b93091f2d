//! The program `limiter`.

mod args;
mod client;
mod logs;
mod offline;
mod online;
mod output;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use serde_json::json;

use crate::args::{Cli, Command};
use crate::client::Client;
use crate::output::{Output, plain, to_json};

fn main() -> ExitCode {
    let Cli { url, json, command } = Cli::parse();
    match run(command, &url) {
        Ok(output) => {
            print(&if json { to_json(&output.json) } else { output.text });
            ExitCode::SUCCESS
        }
        Err(error) => {
            let cause = format!("{error:#}");
            if json {
                print(&to_json(&json!({ "error": cause })));
            }
            _ = writeln!(io::stderr(), "error: {}", plain(&cause));
            ExitCode::FAILURE
        }
    }
}

/// `println!` would panic once a reader such as `head` has closed the pipe.
fn print(text: &str) {
    _ = writeln!(io::stdout(), "{}", text.trim_end());
}

fn run(command: Command, url: &str) -> Result<Output> {
    match command {
        Command::Offline(command) => offline::run(command),
        Command::Online(command) => online::run(command, &Client::new(url)?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "limiter", &mut script);
            let text = String::from_utf8(script)?;
            Ok(Output { json: json!({ "script": text }), text })
        }
    }
}
