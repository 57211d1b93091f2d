//! One log, which a thread of its own unzips and parses.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use anyhow::{Context, Result};
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

use super::batch::Batch;
use super::time::Times;
use super::{common, json};

const MAX_LINE_BYTES: usize = 64 << 10;
const BATCH_BYTES: usize = 256 << 10;
const SHOWN_CHARS: usize = 200;
const GZIP: [u8; 2] = [0x1f, 0x8b];

pub(super) enum Message {
    Requests(Batch),
    /// The number of lines that could not be read, and the first with its place.
    End {
        skipped: u64,
        first_skipped: Option<String>,
    },
    Failed(anyhow::Error),
}

/// `-` is standard input. `progress` counts the bytes that are read.
pub(super) fn open(path: &Path, progress: &ProgressBar) -> Result<Receiver<Message>> {
    let name = path.display().to_string();
    let input: Box<dyn Read + Send> = if name == "-" {
        Box::new(io::stdin())
    } else {
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        progress.inc_length(file.metadata()?.len());
        Box::new(file)
    };
    let (input, (sender, receiver)) = (progress.wrap_read(input), sync_channel(2));
    thread::Builder::new().spawn(move || {
        let end =
            send_requests(input, &name, &sender).with_context(|| format!("cannot read {name}"));
        drop(sender.send(end.unwrap_or_else(Message::Failed)));
    })?;
    Ok(receiver)
}

fn send_requests(input: impl Read, name: &str, sender: &SyncSender<Message>) -> Result<Message> {
    let mut input = BufReader::with_capacity(MAX_LINE_BYTES, input);
    let mut input: BufReader<Box<dyn Read>> = BufReader::with_capacity(
        MAX_LINE_BYTES,
        if input.fill_buf()?.starts_with(&GZIP) {
            Box::new(MultiGzDecoder::new(input))
        } else {
            Box::new(input)
        },
    );
    let (mut batch, mut times, mut bytes) = (Batch::default(), Times::default(), Vec::new());
    let (mut skipped, mut first_skipped) = (0, None);
    for number in 1_u64.. {
        let is_cut = match read_line(&mut input, &mut bytes) {
            Ok(Line::Whole) => false,
            Ok(Line::Cut) => true,
            Ok(Line::EndOfLog) => break,
            // A gzip file that is still being written ends early.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                skipped += 1;
                first_skipped
                    .get_or_insert_with(|| format!("{name}:{number}: the file is cut short"));
                break;
            }
            Err(error) => return Err(error.into()),
        };
        let line =
            str::from_utf8(&bytes).map_or_else(|_| String::from_utf8_lossy(&bytes), Cow::Borrowed);
        // A file that was truncated while it was open has zeros before its next line.
        let line = line.trim_start_matches(['\u{feff}', '\0']).trim_ascii();
        let is_read = match line.as_bytes().first() {
            None => true,
            _ if is_cut => false,
            Some(b'{') => json::Fields::parse(line)
                .and_then(|own| own.request(&mut times).map(|request| batch.push(&request)))
                .is_some(),
            Some(_) => {
                common::parse(line, &mut times).map(|request| batch.push(&request)).is_some()
            }
        };
        if !is_read {
            skipped += 1;
            first_skipped.get_or_insert_with(|| {
                format!("{name}:{number}: {}", String::from_iter(line.chars().take(SHOWN_CHARS)))
            });
        }
        if batch.bytes() >= BATCH_BYTES {
            sender
                .send(Message::Requests(std::mem::take(&mut batch)))
                .ok()
                .context("the replay has ended")?;
        }
    }
    drop(sender.send(Message::Requests(batch)));
    Ok(Message::End { skipped, first_skipped })
}

enum Line {
    Whole,
    /// Only its first [`MAX_LINE_BYTES`] were kept.
    Cut,
    EndOfLog,
}

/// Replaces `bytes` with the next line.
fn read_line(input: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<Line> {
    bytes.clear();
    match input.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', bytes)? {
        0 => Ok(Line::EndOfLog),
        MAX_LINE_BYTES if !bytes.ends_with(b"\n") => input.skip_until(b'\n').map(|_| Line::Cut),
        _ => Ok(Line::Whole),
    }
}
