//! The web page's files, which are part of the binary.

use axum::http::header;
use axum::routing::get;

use super::routes::Route;

/// Even if a model's output became markup, it could run and fetch nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Its path, its type and its text.
macro_rules! served {
    ($name:literal, $kind:expr) => {
        (concat!("/page/", $name), $kind, include_str!(concat!("../../page/", $name)))
    };
}

const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    served!("style.css", "text/css; charset=utf-8"),
    served!("icon.svg", "image/svg+xml"),
    served!("api.js", SCRIPT),
    served!("chat.js", SCRIPT),
    served!("dom.js", SCRIPT),
    served!("main.js", SCRIPT),
    served!("markdown.js", SCRIPT),
    served!("pool.js", SCRIPT),
    served!("vendor/marked.js", SCRIPT),
];

pub fn routes() -> impl Iterator<Item = Route> {
    FILES.into_iter().map(|(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (path, get((headers, text)))
    })
}
