//! Handlers that use an adapter's own types, written once for both.

/// Chains `$add!(router, path, handler)` for each of them. `$wrapper` is the framework's own extractor
/// of an extension.
macro_rules! typed_handlers {
    ($router:expr, $add:ident, $handler:expr, $adapter:ident, $wrapper:ty) => {{
        use $adapter::{ClientAddress, Decisions, Rejection, Usage};
        let (router, handler) = ($router, $handler.clone());
        let router = $add!(router, "/extract/usage", async |usage: Usage| {
            usage.report(3);
            "reported"
        });
        let router = $add!(router, "/extract/extension", async |usage: $wrapper| {
            usage.report(3);
            "reported"
        });
        let router = $add!(router, "/extract/decisions", async |decisions: Decisions| {
            decisions.get("only").unwrap().remaining().to_string()
        });
        let router =
            $add!(router, "/extract/optional", async |a: Option<Usage>, b: Option<Decisions>| {
                format!("{} {}", a.is_some(), b.is_some())
            });
        let router =
            $add!(router, "/extract/address", async |address: ClientAddress| address.to_string());
        $add!(router, "/extract/question-mark", move |step: String| {
            let gate = handler.gate();
            async move {
                let (limit, db) = (|| gate.limit("only").unwrap(), || gate.backend("db").unwrap());
                match &*step {
                    "check" => drop(limit().check("ann").await?),
                    "peek" => limit().peek("ann").await?.refusal().map_or(Ok(()), Err)?,
                    _ => db().call(async { Err("a secret") }).await?,
                }
                Ok::<_, Rejection>("passed")
            }
        })
    }};
}

/// The header in which a server's outermost middleware repeats a response's `Refusal`, as JSON.
pub(super) const REFUSAL: &str = "x-test-refusal";
