//! The arguments and the error of a handler.

use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::{FromRequest, HttpMessage, HttpRequest, HttpResponse, ResponseError};
use limiter_core::RequestView;
use limiter_core::adapter::{Missing, client_address};

use crate::request::View;
use crate::response::respond;

limiter_core::handler_types!();

impl ResponseError for Rejection {
    fn status_code(&self) -> StatusCode {
        self.error_response().status()
    }

    fn error_response(&self) -> HttpResponse {
        respond(self.reply().clone())
    }
}

macro_rules! extractor {
    ($name:ident, |$request:ident| $find:expr) => {
        impl FromRequest for $name {
            type Error = Rejection;
            type Future = Ready<Result<Self, Rejection>>;

            fn from_request($request: &HttpRequest, _: &mut Payload) -> Self::Future {
                ready($find.map_err(Rejection::from))
            }
        }
    };
}

extractor!(Usage, |request| request.extensions().get().cloned().ok_or(Missing::Usage));
extractor!(Decisions, |request| request.extensions().get().cloned().ok_or(Missing::Decisions));
extractor!(ClientAddress, |request| client_address(View(request).peer()).map(Self));
