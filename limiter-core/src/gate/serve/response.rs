//! Writes the gate's replies and quota headers into a framework's response.

use std::sync::atomic::Ordering::Relaxed;

use super::adapter::{Adapter, ReplyTo, header};
use crate::gate::admit::Denial;
use crate::gate::respond::FieldValue::{Number, Text};
use crate::gate::respond::{Field, QuotaStatus, grpc};
use crate::gate::rules::Rules;
use crate::values::refusal::Reason;
use crate::values::reply::Reply;

/// Answers a request that never reached its handler with the refusal itself.
#[inline(never)]
pub(super) fn refuse<A: Adapter>(
    rules: &Rules,
    request: A::Request,
    denial: &Denial<'_>,
) -> A::Output {
    let view = A::view(&request);
    if let Some(header) = rules.clients.ignored_header() {
        rules.context.hints.search_headers(&view, header, true);
    }
    let reply = match grpc::Flavor::of(&view) {
        Some(flavor) => grpc::reply(flavor, &denial.refusal),
        None => rules.reply(&denial.refusal, denial.tightest.map(|tightest| tightest.limit)),
    };
    drop(view);
    send_reply(rules, ReplyTo::<A>::Request(request), reply, denial, false)
}

/// Turns `reply`, a refusal or a degraded answer, into a response with quota headers, and counts
/// `denial` on its route.
#[inline]
pub(super) fn send_reply<A: Adapter>(
    rules: &Rules,
    reply_to: ReplyTo<A>,
    mut reply: Reply,
    denial: &Denial<'_>,
    is_degraded: bool,
) -> A::Output {
    use Field::{ContentType, Limit, Remaining, Reset, RetryAfter};
    let counters = denial.route.map(|id| &rules.route(id).counters);
    counters.inspect(|counters| counters.count_unserved(denial.refusal.reason(), is_degraded));
    rules.steering.iter().for_each(|steering| steering.count_unserved(is_degraded));
    if denial.refusal.is_over_share() {
        rules.context.overload.over_share.fetch_add(1, Relaxed);
        counters.inspect(|counters| counters.over_share.increment(1));
    }
    let mut quota = denial.tightest.and_then(|tightest| tightest.status(rules));
    // The usual 429 gets all its headers at once, which takes half the time. A hook's headers and
    // content type do not, because they may be invalid and must then be left out.
    let is_usual = reply.headers.is_empty() && reply.has_problem_body;
    let numbers = quota.as_ref().filter(|_| is_usual).and_then(QuotaStatus::x_ratelimit);
    let mut output = match (numbers, reply.retry_after, reply.content_type.take()) {
        (Some([limit, remaining, reset]), Some(wait), Some(content_type)) => {
            let mut output = A::respond(reply_to, Reply { retry_after: None, ..reply });
            let values =
                [Text(content_type), Number(wait), Number(limit), Number(remaining), Number(reset)];
            A::set_headers(&mut output, [ContentType, RetryAfter, Limit, Remaining, Reset], values);
            quota = quota.and_then(QuotaStatus::without_x_ratelimit);
            output
        }
        (_, _, content_type) => A::respond(reply_to, Reply { content_type, ..reply }),
    };
    if let Some(quota) = quota {
        write_quota::<A>(&mut output, quota);
    }
    output
}

/// Writes the quota headers, unless a gate further in has written tighter ones.
#[inline(never)]
pub(super) fn write_quota<A: Adapter>(output: &mut A::Output, quota: QuotaStatus) {
    let is_tightest = |output: &A::Output, field: Field| {
        header::<A>(output, field.name())
            .is_none_or(|theirs| is_tighter::<A>(&quota, output, theirs))
    };
    if is_tightest(output, Field::Remaining)
        && let Some(values) = quota.x_ratelimit()
    {
        A::set_headers(output, QuotaStatus::X_RATELIMIT, values.map(Number));
    }
    // The draft warns that a client may take these for the quota of a redirect's target.
    if quota.ietf.is_some()
        && !matches!(A::status(output), Some(300..400))
        && is_tightest(output, Field::RateLimit)
        && let Some(values) = quota.ietf
    {
        A::set_headers(output, QuotaStatus::IETF, values.map(Text));
    }
}

/// Whether `quota` is tighter than the one whose remainder is in the header value `theirs`. A limit
/// that refused is the tightest, whatever it has left.
#[cold]
fn is_tighter<A: Adapter>(quota: &QuotaStatus, output: &A::Output, theirs: &[u8]) -> bool {
    let read = |value| {
        str::from_utf8(value)
            .ok()?
            .rsplit(";a=")
            .next()?
            .split(';')
            .next()?
            .trim()
            .parse::<u64>()
            .ok()
    };
    let refills_later = || {
        header::<A>(output, Field::Reset.name())
            .and_then(read)
            .is_some_and(|reset| quota.reset > reset)
    };
    read(theirs).is_none_or(|theirs| {
        A::status(output) != Some(429)
            && !A::reason(output).is_some_and(Reason::is_from_limit)
            && (quota.remaining < theirs || (quota.remaining == theirs && refills_later()))
    })
}
