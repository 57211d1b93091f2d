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
use crate::output::{Output, plain};

fn main() -> ExitCode {
    let Cli { url, json, command } = Cli::parse();
    // Writes may fail, as a reader such as `head` can leave.
    match run(command, &url) {
        Ok(output) => {
            _ = writeln!(
                io::stdout(),
                "{}",
                if json { output.to_json() } else { output.text.trim_end().to_owned() }
            );
            ExitCode::SUCCESS
        }
        Err(error) => {
            let cause = format!("{error:#}");
            if json {
                _ = writeln!(
                    io::stdout(),
                    "{}",
                    Output { json: json!({ "error": cause }), text: String::new() }.to_json()
                );
            }
            _ = writeln!(io::stderr(), "error: {}", plain(&cause));
            ExitCode::FAILURE
        }
    }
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
