//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;

/// Checks a file of limits, replays access logs through it, and steers a running fleet.
#[derive(Parser)]
#[command(
    name = "limiter",
    version,
    after_help = "The console's token is read from LIMITER_TOKEN."
)]
pub(crate) struct Cli {
    /// The console of any replica
    #[arg(
        long,
        global = true,
        env = "LIMITER_URL",
        hide_env_values = true,
        default_value = "http://127.0.0.1:3000/_limiter"
    )]
    pub(crate) url: String,

    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,

    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    Offline(Offline),
    #[command(flatten)]
    Online(Online),
    /// Print the completions for a shell
    Completions { shell: Shell },
}

#[derive(Subcommand)]
pub(crate) enum Offline {
    /// Validate a file, and show the most that each limit can pass
    Check { file: PathBuf },
    /// Show what a file applies to one request
    Explain {
        file: PathBuf,
        /// A method and a path, such as "POST /login"
        #[arg(required = true)]
        request: Vec<String>,
    },
    /// Print the JSON Schema of the file
    Schema,
    /// Show who a file would have refused in access logs
    Replay {
        file: PathBuf,
        /// In common, combined or JSON lines format, gzipped or not; - is standard input
        #[arg(required = true, value_name = "LOG")]
        logs: Vec<PathBuf>,
    },
}

#[derive(Subcommand)]
pub(crate) enum Online {
    /// Show the traffic, the limits, the backends and the replicas
    Status,
    /// Show the heaviest keys of the last minute
    Top { limit: Option<String> },
    /// Show what one key has left
    Show {
        #[command(flatten)]
        key: Key,
        /// The plan that its user is on
        #[arg(long)]
        plan: Option<String>,
    },
    /// Forgive all that one key has spent, and lift its ban
    Reset(Key),
    /// Refuse all requests of a client
    Block(Client),
    /// Exempt a client from all limits
    Allow(Client),
    /// Change a limit's quota, for one key or in place of its base quota
    Quota {
        limit: String,
        /// Such as 100/min; a number of requests in flight; blocked; or unlimited
        rate: String,
        /// Its value, or its handle from `top`
        #[arg(long)]
        key: Option<String>,
        /// For a token bucket [default: the rate's count]
        #[arg(long)]
        burst: Option<u64>,
        /// Only show which of the top keys it would refuse
        #[arg(long)]
        preview: bool,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Make a limit count and report, but refuse nothing
    Shadow {
        limit: String,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Answer a route with its stale copy or fallback, or else a 503
    Degrade {
        /// A pattern of the file, such as "GET /search"
        route: String,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Hold a backend's breaker open or closed
    Breaker {
        backend: String,
        #[arg(value_parser = ["open", "closed"], ignore_case = true)]
        state: String,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// List the changes in force
    Changes,
    /// End a change
    Undo { id: String },
}

#[derive(Args)]
pub(crate) struct Key {
    pub(crate) limit: String,
    /// Its value, or its handle from `top`
    pub(crate) key: String,
}

#[derive(Args)]
pub(crate) struct Client {
    /// An address, a network or user:ID
    pub(crate) who: String,
    #[command(flatten)]
    pub(crate) options: ChangeOptions,
}

#[derive(Args)]
pub(crate) struct ChangeOptions {
    /// How long the change lasts
    #[arg(long = "for", value_name = "TIME", default_value = "1h")]
    pub(crate) lifetime: String,
    /// Why, for the log and for others
    #[arg(long)]
    pub(crate) reason: Option<String>,
    /// Confirm a change that hits everyone
    #[arg(long)]
    pub(crate) yes: bool,
}
