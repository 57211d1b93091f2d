//! The arguments and the error of a handler.

limiter_core::handler_types!();

#[cfg(feature = "axum")]
mod on_axum {
    use std::convert::Infallible;

    use axum::extract::{FromRequestParts, OptionalFromRequestParts};
    use axum::response::{IntoResponse, Response};
    use http::request::Parts;
    use limiter_core::adapter::{Missing, client_address};

    use super::{ClientAddress, Decisions, Rejection, Usage};

    impl IntoResponse for Rejection {
        fn into_response(self) -> Response {
            crate::response::respond(*self.0).into_response()
        }
    }

    macro_rules! extractor {
        ($name:ident, |$parts:ident| $find:expr) => {
            impl<S: Sync> FromRequestParts<S> for $name {
                type Rejection = Rejection;

                async fn from_request_parts($parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
                    Ok($find?)
                }
            }

            impl<S: Sync> OptionalFromRequestParts<S> for $name {
                type Rejection = Infallible;

                async fn from_request_parts(
                    $parts: &mut Parts,
                    _: &S,
                ) -> Result<Option<Self>, Infallible> {
                    Ok($find.ok())
                }
            }
        };
    }

    extractor!(Usage, |parts| parts.extensions.get::<Self>().cloned().ok_or(Missing::Usage));
    extractor!(Decisions, |parts| parts
        .extensions
        .get::<Self>()
        .cloned()
        .ok_or(Missing::Decisions));
    extractor!(ClientAddress, |parts| client_address(crate::request::peer(&parts.extensions))
        .map(Self));
}
