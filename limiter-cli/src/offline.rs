//! The commands that need only files.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use limiter_core::Config;
use limiter_core::offline::{Inspection, Replay};
use serde_json::{Value, json};

use crate::args::Offline;
use crate::logs;
use crate::output::{Output, cell, list, plain, table};

pub(crate) fn run(command: Offline) -> Result<Output> {
    match command {
        Offline::Check { file } => check(&file),
        Offline::Explain { file, request } => explain(&file, &request.join(" ")),
        Offline::Schema => Ok(Output {
            json: serde_json::from_str(Config::json_schema())?,
            text: Config::json_schema().into(),
        }),
        Offline::Replay { file, logs } => replay(&file, &logs),
    }
}

fn lines(text: &str) -> String {
    text.lines().map(|line| plain(line) + "\n").collect()
}

fn check(file: &Path) -> Result<Output> {
    let inspection = Inspection::new(&Config::from_file(file)?)?;
    let (routes, bounds) = (inspection.to_string(), json!(inspection.bounds()));
    let columns = [
        ("LIMIT", "/limit"),
        ("PLAN", "/plan"),
        ("QUOTA", "/quota"),
        ("MOST PER KEY", "/most"),
        ("", "/within"),
    ];
    let text = format!(
        "{}\n{}\n{} is valid",
        lines(&routes),
        table(&bounds, &columns),
        plain(&file.to_string_lossy())
    );
    Ok(Output { json: json!({ "valid": true, "limits": bounds, "routes": routes }), text })
}

fn explain(file: &Path, request: &str) -> Result<Output> {
    let explanation = Inspection::new(&Config::from_file(file)?)?.explain(request)?;
    let rules = Vec::from_iter(explanation.rules.iter().map(|rule| format!("{rule:?}"))).join(", ");
    let matches = if rules.is_empty() { "no rule" } else { &rules };
    let unlimited = if explanation.limits.is_empty() { "  no limits\n" } else { "" };
    let text =
        lines(&format!("{} matches {matches}\n{unlimited}{}", request.trim(), explanation.text));
    Ok(Output { json: json!(explanation), text })
}

fn replay(file: &Path, paths: &[PathBuf]) -> Result<Output> {
    let mut replay = Replay::new(&Config::from_file(file)?)?;
    let omissions = logs::read(paths, |request| replay.run(request))?;
    let report = replay.finish();
    if let (0, Some(first)) = (report.requests, &omissions.first_skipped) {
        bail!("no line could be read; the first is {first}");
    }
    let share = 100.0 * report.refused as f64 / report.requests.max(1) as f64;
    let mut text =
        format!("{} requests, {} refused ({share:.2}%)\n", report.requests, report.refused);
    let counts = [
        (report.denied, "were refused before any limit, such as by `client.deny`".to_owned()),
        (
            omissions.late,
            "more were left out as too far out of order; if logs were joined, give them separately"
                .to_owned(),
        ),
        (
            omissions.skipped,
            format!(
                "lines were skipped; the first is {}",
                omissions.first_skipped.as_deref().unwrap_or_default()
            ),
        ),
    ];
    text.extend(
        counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {}\n", plain(what))),
    );

    let mut json = json!(report);
    let columns = [
        ("LIMIT", "/name"),
        ("QUOTA", "/quota"),
        ("SHADOW", "/shadow"),
        ("KEYS", "/keys"),
        ("REFUSED", "/refused"),
        ("SMALLEST FOR 99.9%", "/smallest_quota"),
    ];
    text += &format!("\n{}", table(&json["limits"], &columns));
    text.extend(list(&json["limits"]).iter().map(clients));
    let notes = report
        .limits
        .iter()
        .filter_map(|limit| Some(format!("\n{}: {}", limit.name, plain(limit.note.as_ref()?))));
    text.extend(notes);
    (json["skipped"], json["first_skipped"], json["late"]) =
        (omissions.skipped.into(), omissions.first_skipped.into(), omissions.late.into());
    Ok(Output { json, text })
}

fn clients(limit: &Value) -> String {
    let (name, verb) =
        (cell(&limit["name"]), if limit["shadow"] == true { "would refuse" } else { "refuses" });
    match list(&limit["clients"]) {
        [] => String::new(),
        _ => format!(
            "\n{name} {verb}\n{}",
            table(&limit["clients"], &[("CLIENT", "/client"), ("REQUESTS", "/refused")])
        ),
    }
}
