//! The requests that we make of the hub, and what its refusals mean.

use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::id::{is_commit, is_plain, is_sha256};
use super::{RepoId, Settings};
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: u32 = 5;

#[derive(Clone)]
pub struct Client {
    pub id: RepoId,
    endpoint: String,
    token: Option<String>,
    /// The variable that names the proxy, if there is one.
    proxy: Option<String>,
    pub large_bytes: u64,
    agent: Agent,
}

/// A revision as it is now.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

/// What the hub says of a file before it is fetched.
#[derive(Clone)]
pub struct Description {
    /// Names the content. Safe to put in a path.
    pub etag: String,
    pub size: Option<u64>,
}

impl Description {
    /// The etag of a large file is its digest, on mirrors too.
    pub fn sha256(&self) -> Option<&str> {
        is_sha256(&self.etag).then_some(&self.etag)
    }
}

/// A failed request.
pub enum Failure {
    /// Another try may succeed, after any pause that the hub has named.
    Passing(Error, Option<Duration>),
    Lasting(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Passing(error, _) | Failure::Lasting(error)) = failure;
        error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

impl Client {
    pub fn new(id: RepoId, settings: Settings) -> Result<Self> {
        let Settings { endpoint, token, large_bytes, .. } = settings;
        let proxy = settings.proxy.as_ref().map_or(Ok(None), |proxy| proxy.open(&endpoint))?;
        let variable = settings.proxy.filter(|_| proxy.is_some()).map(|proxy| proxy.variable);
        #[expect(deprecated, reason = "ring lacks post-quantum keys, but is a far smaller build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy)
            .user_agent(concat!("orihon/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(MAX_REDIRECTS)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.patience));
        Ok(Self {
            id,
            endpoint,
            token,
            proxy: variable,
            large_bytes,
            agent: config.build().new_agent(),
        })
    }

    pub fn list(&self) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Model {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let (name, revision) = (&self.id.name, escape(&self.id.revision, b""));
        let url = format!("{}/api/models/{name}/revision/{revision}", self.endpoint);
        let mut response = self.check(self.authorise(self.agent.get(url)).call())?;
        let body = response.body_mut().read_to_vec().map_err(|error| self.unreachable(error))?;
        let model: Model = serde_json::from_slice(&body).map_err(|error| self.garbled(error))?;
        if !is_commit(&model.sha) {
            return Err(self.garbled("the commit is not a hash").into());
        }
        let files = model.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Listing { commit: model.sha, files })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Description, Failure> {
        let mut url = self.file_url(commit, name);
        let origin = Vec::from_iter(self.endpoint.split('/').take(3)).join("/");
        // Only redirects within the hub are followed: the storage behind it has other etags.
        for _ in 0..MAX_REDIRECTS {
            let request = self.authorise(self.agent.head(&url)).config().max_redirects(0).build();
            let response = self.check(request.call())?;
            let is_redirect = response.status().is_redirection();
            let linked = header(&response, "x-linked-etag");
            let location = header(&response, "location").filter(|_| is_redirect);
            let path = location.map(|own| own.strip_prefix(&origin).unwrap_or(own));
            let says_enough = linked.is_some() && header(&response, "x-linked-size").is_some();
            if let Some(path) = path.filter(|path| path.starts_with('/') && !says_enough) {
                url = format!("{origin}{path}");
                continue;
            }
            let etag = linked.or(header(&response, "etag")).unwrap_or_default();
            let etag = etag.trim_start_matches("W/").trim_matches('"');
            if !is_plain(etag) {
                return Err(self.garbled(format!("{name} has no usable etag")).into());
            }
            let own_size = header(&response, "content-length").filter(|_| !is_redirect);
            let size = header(&response, "x-linked-size").or(own_size);
            return Ok(Description { etag: etag.into(), size: size.and_then(|n| n.parse().ok()) });
        }
        Err(self.garbled(format!("{name} is redirected without end")).into())
    }

    /// A file's bytes up to `end` at least, and the offset of the first: `from`, or zero if the
    /// server cannot resume.
    pub fn read(
        &self,
        commit: &str,
        name: &str,
        (from, end): (u64, Option<u64>),
    ) -> Result<(u64, impl Read), Failure> {
        let request = || self.authorise(self.agent.get(self.file_url(commit, name)));
        if from > 0 || end.is_some() {
            let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
            let answer = request().header("range", format!("bytes={from}-{last}")).call();
            if !answer.as_ref().is_ok_and(|response| response.status() == 416) {
                let response = self.check(answer)?;
                let range = header(&response, "content-range").unwrap_or_default();
                let resumed = range.starts_with(&format!("bytes {from}-"));
                if resumed || response.status() == 200 {
                    let start = if resumed { from } else { 0 };
                    return Ok((start, response.into_body().into_reader()));
                }
            }
        }
        Ok((0, self.check(request().call())?.into_body().into_reader()))
    }

    pub fn read_range(
        &self,
        commit: &str,
        name: &str,
        range: Range<u64>,
    ) -> Result<impl Read, Failure> {
        let request = self.authorise(self.agent.get(self.file_url(commit, name)));
        let response = self.check(
            request.header("range", format!("bytes={}-{}", range.start, range.end - 1)).call(),
        )?;
        let given = header(&response, "content-range").unwrap_or_default();
        if !given.starts_with(&format!("bytes {}-", range.start)) {
            let (Self { id, endpoint, .. }, remedy) =
                (self, "download all of it with `orihon pull`");
            return Err(Error::checkpoint(format!(
                "{endpoint} serves no parts of {id}'s files: {remedy}"
            ))
            .into());
        }
        Ok(response.into_body().into_reader())
    }

    fn file_url(&self, commit: &str, name: &str) -> String {
        format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id.name, escape(name, b"/"))
    }

    fn authorise<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn check(
        &self,
        answer: Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>, Failure> {
        let response = answer.map_err(|error| self.unreachable(error))?;
        let (RepoId { name, revision, .. }, endpoint) = (&self.id, &self.endpoint);
        let log_in = match self.token {
            Some(_) => "check that your token (HF_TOKEN or `hf auth login`) may read it",
            None => "set HF_TOKEN or run `hf auth login`",
        };
        let status = response.status();
        let is_passing = status.is_server_error() || matches!(status.as_u16(), 408 | 429);
        let reason = header(&response, "x-error-message");
        let reason = reason.map(|words| format!(": {words}")).unwrap_or_default();
        let error = Error::checkpoint(match (status.as_u16(), header(&response, "x-error-code")) {
            (..=399, _) => return Ok(response),
            (_, Some("GatedRepo")) => {
                format!("{name} is gated: accept its terms at {endpoint}/{name}, then {log_in}")
            }
            (_, Some("RevisionNotFound")) => {
                format!("{name} has no branch, tag or commit {revision} at {endpoint}")
            }
            (401 | 403 | 404, _) => format!(
                "{endpoint} has no model {name} for you ({status}{reason}): check the spelling \
                 or, if it is private or gated, {log_in}"
            ),
            _ if is_passing => {
                format!("{endpoint} answered {status} for {name}{reason}; try again later")
            }
            _ => format!("{endpoint} answered {status} for {name}{reason}"),
        });
        Err(if is_passing { Failure::Passing(error, named_pause(&response)) } else { error.into() })
    }

    fn unreachable(&self, error: ureq::Error) -> Failure {
        let Self { id, endpoint, .. } = self;
        let way = self.proxy.as_ref().map(|name| format!(" (with {name} set)")).unwrap_or_default();
        let problem = format!("{endpoint} cannot be reached{way} to fetch {id}: {error}");
        Failure::Passing(Error::checkpoint(problem), None)
    }

    fn garbled(&self, problem: impl Display) -> Error {
        let Self { id, endpoint, .. } = self;
        Error::checkpoint(format!("{endpoint} does not answer like a hub for {id}: {problem}"))
    }
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `RateLimit: "api";r=0;t=SECONDS`, whose time is rounded down, or from `Retry-After`.
fn named_pause(response: &Response<Body>) -> Option<Duration> {
    let number = |key| {
        let mut fields = header(response, "ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(key)?.parse::<u32>().ok())
    };
    let reset = number("t=").filter(|_| number("r=") == Some(0)).map(|t| u64::from(t) + 1);
    reset.or_else(|| header(response, "retry-after")?.parse().ok()).map(Duration::from_secs)
}

fn escape(text: &str, kept: &[u8]) -> String {
    let plain = |b: u8| b.is_ascii_alphanumeric() || b"._-".contains(&b) || kept.contains(&b);
    text.bytes()
        .map(|b| if plain(b) { char::from(b).into() } else { format!("%{b:02X}") })
        .collect()
}
