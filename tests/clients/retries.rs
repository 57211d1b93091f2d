//! What is sent again.

use axum::extract::Request;
use limiter_tower::Reason;

use crate::support::*;

#[tokio::test]
async fn passing_failures_are_retried_and_other_answers_are_not() {
    for kind in BOTH {
        for status in [408, 429, 500, 502, 503, 504, 529, HANG_UP] {
            let rig = Rig::new(kind, "").await;
            rig.will_say([status, status]);
            assert_eq!((rig.get().await, rig.calls()), (Ok(200), 3), "{kind:?} {status}");
        }
        for status in [200, 304, 400, 401, 403, 404, 409, 501, 505] {
            let rig = Rig::new(kind, "").await;
            rig.will_say([status]);
            assert_eq!((rig.get().await, rig.calls()), (Ok(status), 1), "{kind:?}");
        }
    }
}

#[tokio::test]
async fn the_last_answer_or_error_is_returned_whole() {
    for kind in BOTH {
        let rig = Rig::new(kind, "").await;
        rig.will_answer([answer(500, &[]), answer(500, &[]), answer(502, &[("x-last", "yes")])]);
        let (head, body) =
            rig.send(Request::get("/"), Payload::Text("")).await.unwrap().into_parts();
        assert_eq!((head.status.as_u16(), head.headers["x-last"].as_bytes()), (502, &b"yes"[..]));
        assert_eq!(axum::body::to_bytes(body, 99).await.unwrap(), "said");
        rig.will_say([HANG_UP; 3]);
        assert_eq!((rig.get().await, rig.calls()), (Err(Failure::NoAnswer), 3));
    }
}

#[tokio::test]
async fn only_what_is_safe_to_repeat_is_repeated_and_then_as_it_was() {
    let keyed = |method, key| Request::builder().method(method).header("Idempotency-Key", key);
    for kind in BOTH {
        for (head, payload, calls) in [
            (Request::put("/"), Payload::Text("data"), 3),
            (Request::delete("/"), Payload::Text("data"), 3),
            (keyed("POST", "k1"), Payload::Text("data"), 3),
            (keyed("PATCH", "k1"), Payload::Text("data"), 3),
            (keyed("POST", " "), Payload::Text("data"), 1),
            (Request::post("/"), Payload::Text("data"), 1),
            (Request::patch("/"), Payload::Text("data"), 1),
            (Request::put("/"), Payload::Stream("data"), 1),
            (keyed("POST", "k1"), Payload::Stream("data"), 1),
        ] {
            let (rig, what) = (Rig::new(kind, "").await, format!("{kind:?} {head:?}"));
            rig.will_say([503; 3]);
            assert_eq!((rig.status(head, payload).await, rig.calls()), (Ok(503), calls), "{what}");
            let requests = &rig.script.lock().requests;
            for (head, body) in requests {
                assert_eq!(
                    (&head.headers, &head.method),
                    (&requests[0].0.headers, &requests[0].0.method)
                );
                assert_eq!((head.uri.to_string().as_str(), &body[..]), ("/v1?q=1", &b"data"[..]));
            }
        }
    }
}

#[tokio::test]
async fn failures_open_the_breaker_even_unretried_and_a_429_does_not() {
    for kind in BOTH {
        let rig = Rig::new(kind, "breaker = { consecutive_failures = 2, open_for = '1h' }").await;
        rig.will_say([429, 429, 429, 500, HANG_UP]);
        assert_eq!(rig.get().await, Ok(429));
        assert_eq!(rig.status(Request::post("/"), Payload::Text("")).await, Ok(500));
        assert_eq!(rig.get().await, Err(Failure::NoAnswer));
        assert_eq!((rig.get().await, rig.calls()), (Err(Failure::Refused(Reason::BreakerOpen)), 5));
    }
}

#[tokio::test]
async fn retries_are_charged_to_the_backends_limits() {
    for kind in BOTH {
        let rig = Rig::new(kind, "limits = 'quota'\n[limits.quota]\nrate = '2/day'").await;
        rig.will_say([500; 3]);
        assert_eq!((rig.get().await, rig.calls()), (Ok(500), 2));
        assert_eq!(rig.get().await, Err(Failure::Refused(Reason::BackendLimited)));
    }
}
