//! The `llm` example, with its vendor on a real socket.

#[allow(dead_code, reason = "the test takes the place of its `main`")]
#[path = "../examples/llm.rs"]
mod llm;

use std::net::SocketAddr;

use axum::http::Request;
use http_body_util::BodyExt;
use tower::ServiceExt;

#[tokio::test]
async fn a_tenant_pays_for_what_is_streamed_and_nothing_when_the_vendor_is_busy() {
    let app = llm::app(llm::start_vendor().await.unwrap()).unwrap();
    let chat = async |tenant: &str, prompt: &str| {
        let request = Request::post("/chat").header("x-tenant", tenant);
        let request = request.extension(SocketAddr::from(([127, 0, 0, 1], 1)));
        let Ok(response) = app.clone().oneshot(request.body(prompt.to_owned()).unwrap()).await;
        let (head, body) = response.into_parts();
        let left: u64 = head.headers["x-ratelimit-remaining"].to_str().unwrap().parse().unwrap();
        (head.status.as_u16(), left, body.collect().await.unwrap().to_bytes())
    };
    assert_eq!(chat("acme", "a b c").await, (200, 9_500, "a\nb\nc\n".into()));
    assert_eq!(chat("acme", "busy").await, (503, 9_497, "".into()));
    assert_eq!(chat("acme", "a").await.1, 9_497);
    let (status, _, body) = chat("other", "a").await;
    assert!(status == 503 && str::from_utf8(&body).unwrap().contains("paused"));
}
