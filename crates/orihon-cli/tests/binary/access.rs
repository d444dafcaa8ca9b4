//! The key, and what keeps other web pages out.

use serde_json::Value;

use crate::server::{CHAT, Server, serve};
use crate::support::{LLAMA, fails};

const SLEEP: &[u8] = br#"{"model": "m"}"#;

fn start(options: &[&str]) -> Server {
    Server::start(&[&[&*format!("m={LLAMA}")], options].concat())
}

#[test]
fn a_key_guards_all_but_health_and_the_page() {
    let mut command = serve(&[&format!("m={LLAMA}")]);
    command.env("ORIHON_API_KEY", "abab");
    for server in [start(&["--api-key", "abab"]), Server::spawn(command)] {
        for path in ["/health", "/", "/page/main.js", "/page/vendor/marked.js"] {
            assert_eq!(server.get(path).status, 200, "{path}");
        }
        for path in [
            "/metrics",
            "/memory",
            "/v1/models",
            "/v1/responses/a",
            CHAT,
            "/models/sleep",
            "/page/a",
            "/a",
        ] {
            for method in ["GET", "POST", "DELETE"] {
                let refusal = server.send(method, path, SLEEP);
                assert_eq!(refusal.error(401, "key")["code"], "invalid_api_key");
                assert_eq!(refusal.headers["www-authenticate"], "Bearer");
            }
        }
        let status = |header| server.send_with(&[header], "GET", "/memory", b"").status;
        for wrong in ["Bearer ab", "Bearer ababab", "Bearer abaB", "Bearer ", "Basic abab", "abab"]
        {
            assert_eq!(status(("authorization", wrong)), 401, "{wrong}");
        }
        assert_eq!([("authorization", "bearer abab"), ("x-api-key", "abab")].map(status), [200; 2]);
        let refusal: Value =
            serde_json::from_str(&server.send("POST", "/v1/messages", b"").text).unwrap();
        assert_eq!(
            [&refusal["type"], &refusal["error"]["type"]],
            ["error", "authentication_error"]
        );
    }
}

#[test]
fn another_origin_is_refused_and_the_own_one_is_not() {
    let server = start(&[]);
    let sleep = |origin| server.send_with(&[("origin", origin)], "POST", "/models/sleep", SLEEP);
    for origin in ["https://example.com", "null", "http://127.0.0.1:1"] {
        let refusal = sleep(origin);
        refusal.error(403, "--allow-origin");
        assert!(!refusal.headers.contains_key("access-control-allow-origin"));
    }
    assert_eq!(server.states(), "m awake");
    assert_eq!(sleep(&format!("http://{}", server.address)).json()["state"], "asleep");
}

#[test]
fn a_listed_origin_gets_through_its_preflight_without_the_key() {
    let server = start(&["--allow-origin", "https://Example.com/", "--api-key", "k"]);
    let asking = [
        ("access-control-request-method", "POST"),
        ("access-control-request-headers", "authorization"),
    ];
    for (origin, is_listed) in
        [("https://example.com", true), ("https://example.com.example.org", false)]
    {
        let preflight =
            server.send_with(&[&asking[..], &[("origin", origin)]].concat(), "OPTIONS", CHAT, b"");
        let reply =
            server.send_with(&[("origin", origin), ("x-api-key", "k")], "GET", "/memory", b"");
        assert_eq!(reply.status, if is_listed { 200 } else { 403 });
        for headers in [preflight.headers, reply.headers] {
            assert_eq!(
                headers.get("access-control-allow-origin").is_some_and(|o| o == origin),
                is_listed
            );
        }
    }
}

#[test]
fn a_public_name_needs_a_flag_or_a_key() {
    let status = |server: &Server, host: &str| {
        let headers = [("host", host), ("origin", &format!("http://{host}")), ("x-api-key", "k")];
        server.send_with(&headers, "GET", "/v1/models", b"").status
    };
    let server = start(&["--allow-host", "Example.org"]);
    for host in [
        "localhost:8000",
        "[::1]:80",
        "10.0.0.7",
        "orihon:8000",
        "host.docker.internal",
        "example.org:1",
    ] {
        assert_eq!(status(&server, host), 200, "{host}");
    }
    for host in
        ["example.com", "localhost.example.com:8000", "127.0.0.1.example.com", "example.com."]
    {
        assert_eq!(status(&server, host), 403, "{host}");
    }
    assert_eq!(status(&start(&["--api-key", "k"]), "example.com"), 200);
}

#[test]
fn a_value_that_could_never_match_is_refused() {
    for (option, value, cause) in [
        ("--api-key", "", "printable"),
        ("--allow-origin", "example.com", "scheme"),
        ("--allow-origin", "https://example.com/app", "scheme"),
        ("--allow-host", "example.com:80", "port"),
    ] {
        fails(&mut serve(&[LLAMA, option, value]), cause);
    }
}

#[test]
fn the_page_may_run_only_its_own_files() {
    let page = start(&[]).get("/");
    assert!(page.text.contains("page/main.js"));
    assert!(
        page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'")
    );
}
