//! Just enough of Redis's protocol to tell where one command ends, and to write a reply.

use redis::Value;

pub(crate) fn encode(reply: &Value) -> Vec<u8> {
    let line = |text: String| format!("{text}\r\n").into_bytes();
    match reply {
        Value::Nil => line("$-1".into()),
        Value::Okay => line("+OK".into()),
        Value::SimpleString(text) => line(format!("+{text}")),
        Value::Int(number) => line(format!(":{number}")),
        Value::ServerError(error) => {
            line(format!("-{} {}", error.code(), error.details().unwrap_or_default()))
        }
        Value::BulkString(bytes) => {
            [&line(format!("${}", bytes.len()))[..], bytes, b"\r\n"].concat()
        }
        Value::Array(items) => line(format!("*{}", items.len()))
            .into_iter()
            .chain(items.iter().flat_map(encode))
            .collect(),
        other => panic!("{other:?} is not in version 2 of the protocol"),
    }
}

/// Removes the complete commands from the front of `received` and returns how many there were.
/// Bytes that are not a command count as one.
pub(crate) fn take_commands(received: &mut Vec<u8>) -> usize {
    let mut count = 0;
    while let Some(rest) = skip_command(received) {
        received.drain(..received.len() - rest.len());
        count += 1;
    }
    count
}

/// What follows the first command, which is an array of bulk strings; `None` while it is
/// incomplete.
fn skip_command(bytes: &[u8]) -> Option<&[u8]> {
    if *bytes.first()? != b'*' {
        return Some(&[]);
    }
    let (arguments, rest) = length_line(bytes)?;
    (0..arguments).try_fold(rest, |rest, _| {
        let (length, rest) = length_line(rest)?;
        rest.get(length + "\r\n".len()..)
    })
}

/// Splits off a line such as `*3` or `$5`.
fn length_line(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (line, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n')? + 1);
    Some((str::from_utf8(&line[1..]).ok()?.trim_end().parse().ok()?, rest))
}
