//! The commands that talk to a console.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::args::{ChangeOptions, Key, Online};
use crate::client::Client;
use crate::output::{Output, cell, list, span, table};

const KEY_COLUMNS: [(&str, &str); 4] =
    [("KEY", "/label"), ("ADMITTED", "/admitted"), ("REFUSED", "/refused"), ("HANDLE", "/handle")];

pub(crate) fn run(command: Online, client: &Client) -> Result<Output> {
    let change = |action, options| {
        Ok(shown(client.post("changes", &change_request(action, options))?, made))
    };
    match command {
        Online::Status => Ok(shown(client.get("status")?, status)),
        Online::Top { limit } => Ok(shown(only(client.get("top")?, limit.as_deref())?, top)),
        Online::Show { key: Key { limit, key }, plan } => Ok(shown(
            client.post("show", &json!({ "limit": limit, "key": key, "plan": plan }))?,
            one_key,
        )),
        Online::Reset(Key { limit, key }) => {
            Ok(shown(client.post("reset", &json!({ "limit": limit, "key": key }))?, |own| {
                cell(&own["text"])
            }))
        }
        Online::Block(own) => change(json!({ "action": "block", "who": own.who }), own.options),
        Online::Allow(own) => change(json!({ "action": "allow", "who": own.who }), own.options),
        Online::Quota { limit, rate, key, burst, preview, options } => {
            let action = json!({ "action": "quota", "limit": limit, "rate": rate, "key": key, "burst": burst });
            if preview {
                Ok(shown(client.post("preview", &change_request(action, options))?, would_refuse))
            } else {
                change(action, options)
            }
        }
        Online::Shadow { limit, options } => {
            change(json!({ "action": "shadow", "limit": limit }), options)
        }
        Online::Degrade { route, options } => {
            change(json!({ "action": "degrade", "route": route }), options)
        }
        Online::Breaker { backend, state, options } => change(
            json!({ "action": "breaker", "backend": backend, "state": state.to_lowercase() }),
            options,
        ),
        Online::Changes => Ok(shown(client.get("changes")?, |own| changes(&own["changes"]))),
        Online::Undo { id } => Ok(shown(client.post("undo", &json!({ "id": id }))?, |own| {
            format!("undone: {}", cell(&own["text"]))
        })),
    }
}

fn change_request(
    mut action: Value,
    ChangeOptions { lifetime, reason, yes }: ChangeOptions,
) -> Value {
    (action["for"], action["reason"], action["yes"]) = (lifetime.into(), reason.into(), yes.into());
    action
}

/// Renders an answer with `text`, and then its caveat and its note about scope, if it has them.
fn shown(json: Value, text: impl FnOnce(&Value) -> String) -> Output {
    let notes = [&json["caveat"], &json["note"]].into_iter().filter(|note| !note.is_null());
    let note = String::from_iter(notes.map(|note| format!("\nnote: {}", cell(note))));
    Output { text: text(&json).trim_end().to_owned() + &note, json }
}

fn only(mut top: Value, name: Option<&str>) -> Result<Value> {
    let Some(name) = name else { return Ok(top) };
    let known = cell(&list(&top["limits"]).iter().map(|limit| limit["name"].clone()).collect());
    let named = list(&top["limits"])
        .iter()
        .filter(|limit| cell(&limit["name"]).eq_ignore_ascii_case(name.trim()));
    top["limits"] = named.cloned().collect();
    ensure!(!list(&top["limits"]).is_empty(), "there is no limit `{name}`; there are {known}");
    Ok(top)
}

fn top(top: &Value) -> String {
    let of_limit = |limit: &Value| {
        let [name, quota, key] = ["name", "quota", "key"].map(|field| cell(&limit[field]));
        format!("{name}: {quota}, by {key}\n{}\n", table(&limit["top"], &KEY_COLUMNS))
    };
    let text = String::from_iter(
        list(&top["limits"]).iter().filter(|limit| !list(&limit["top"]).is_empty()).map(of_limit),
    );
    if text.is_empty() { "no requests in the last minute".into() } else { text }
}

fn one_key(key: &Value) -> String {
    let (who, seconds) =
        (format!("{} in {}", cell(&key["label"]), cell(&key["name"])), |field: &str| {
            key[field].as_u64().map(span)
        });
    let verdict = match (key["reason"].as_str(), seconds("retry_after_seconds")) {
        (None, _) => "the next request would pass".into(),
        (Some(_), None) => format!("it is refused as {}", cell(&key["reason"])),
        (Some(_), Some(wait)) => format!("it is refused as {} for {wait}", cell(&key["reason"])),
    };
    match seconds("reset_seconds") {
        Some(full) => format!(
            "{who}: {} of {} left, and full in {full}; {verdict}",
            key["remaining"], key["limit"]
        ),
        None => format!("{who}: unlimited"),
    }
}

fn made(change: &Value) -> String {
    let (id, left) =
        (cell(&change["id"]), span(change["seconds_left"].as_u64().unwrap_or_default()));
    let scope =
        if change["scope"] == "fleet" { "on the whole fleet" } else { "on this replica only" };
    format!("{id}  {}, for {left}, {scope}\nto end it: limiter undo {id}", cell(&change["text"]))
}

fn would_refuse(preview: &Value) -> String {
    let text = cell(&preview["text"]);
    match list(&preview["would_refuse"]) {
        [] => format!("{text} would refuse none of the top keys, at their pace of the last minute"),
        _ => {
            let columns =
                [&KEY_COLUMNS[..], &[("SECONDS UNTIL REFUSED", "/after_seconds")]].concat();
            format!(
                "{text} would refuse these, at their pace of the last minute\n{}",
                table(&preview["would_refuse"], &columns)
            )
        }
    }
}

fn changes(changes: &Value) -> String {
    let row = |change: &Value| {
        let idle = change["problem"]
            .as_str()
            .map(|why| format!(" (no effect here: {why})"))
            .unwrap_or_default();
        let (text, left) = (
            change["text"].as_str().unwrap_or_default(),
            change["seconds_left"].as_u64().map(span),
        );
        json!([change["id"], format!("{text}{idle}"), left, change["reason"]])
    };
    match list(changes) {
        [] => "no changes are in force\n".into(),
        all => table(
            &all.iter().map(row).collect(),
            &[("ID", "/0"), ("CHANGE", "/1"), ("LEFT", "/2"), ("REASON", "/3")],
        ),
    }
}

fn status(status: &Value) -> String {
    let minute = |field: &str| {
        list(&status["traffic"])
            .iter()
            .rev()
            .take(60)
            .filter_map(|own| own[field].as_u64())
            .sum::<u64>()
    };
    let [admitted, refused, degraded] = ["admitted", "refused", "degraded"].map(minute);
    let gate = &status["gate"];
    let store = match &gate["store"] {
        Value::Null => "none, so each process counts in memory".into(),
        store if store["up"] == true => "up".into(),
        store => format!("down: {}", cell(&store["error"])),
    };
    let mut parts = vec![format!(
        "last minute: {admitted} admitted, {refused} refused, {degraded} degraded\nstore: {store}\n"
    )];
    parts.extend(
        gate["reload_error"]
            .is_string()
            .then(|| format!("the last reload failed: {}\n", cell(&gate["reload_error"]))),
    );
    let lag = |replica: &Value| {
        format!("{:.0} ms", replica["lag_seconds"].as_f64().unwrap_or_default() * 1_000.0)
    };
    let replicas = list(&status["replicas"]).iter().map(|own| {
        json!([
            own["name"],
            own["rules"],
            own["changes"],
            lag(own),
            own["shedding"],
            own["tripped"]
        ])
    });
    let columns = [
        ("REPLICA", "/0"),
        ("RULES", "/1"),
        ("CHANGES", "/2"),
        ("LAG", "/3"),
        ("SHEDDING", "/4"),
        ("OPEN BREAKERS", "/5"),
    ];
    parts.push(table(&replicas.collect(), &columns));
    let columns = [
        ("LIMIT", "/name"),
        ("QUOTA", "/quota"),
        ("SHADOW", "/shadow"),
        ("KEYS HERE", "/keys"),
        ("REFUSED HERE", "/refused"),
    ];
    parts.push(table(&gate["limits"], &columns));
    if !list(&gate["backends"]).is_empty() {
        let columns = [
            ("BACKEND", "/name"),
            ("BREAKER HERE", "/breaker"),
            ("PAUSED (S)", "/paused_seconds"),
            ("IN FLIGHT", "/in_flight"),
            ("SLOTS", "/limit"),
        ];
        parts.push(table(&gate["backends"], &columns));
    }
    parts.push(changes(&status["changes"]));
    parts.join("\n")
}
