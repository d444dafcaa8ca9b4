//! The proxy that the environment names for an endpoint, chosen as Python's clients choose it.

use ureq::{Proxy, ProxyProtocol};

use crate::{Error, Result};

/// It is checked only when a request is to be made, so that cached models open regardless.
#[derive(Clone)]
pub struct Setting {
    pub variable: String,
    address: String,
    exceptions: String,
}

impl Setting {
    /// ureq's own choice ignores the scheme, and passes silently over what it cannot use.
    pub fn find(endpoint: &str, text: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let either = |kind: &str| {
            let name = format!("{kind}_proxy");
            [name.clone(), name.to_uppercase()].into_iter().find_map(|n| Some((text(&n)?, n)))
        };
        let scheme = if endpoint.starts_with("http://") { "http" } else { "https" };
        let (address, variable) = either(scheme).or_else(|| either("all"))?;
        Some(Self { variable, address, exceptions: either("no").unwrap_or_default().0 })
    }

    /// `None` if it cannot be used, but the endpoint is among the exceptions.
    pub fn open(&self, endpoint: &str) -> Result<Option<Proxy>> {
        // The address may hold a password.
        let refusal = |problem| Error::checkpoint(format!("{} {problem}", self.variable));
        let invalid = |_| refusal("is not the address of a proxy");
        let given = Proxy::new(&self.address).map_err(invalid)?;
        let mut builder = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
        builder = given.username().into_iter().fold(builder, |own, name| own.username(name));
        builder = given.password().into_iter().fold(builder, |own, word| own.password(word));
        for host in self.exceptions.split([',', ' ']).filter(|host| !host.is_empty()) {
            builder = builder.no_proxy(host).no_proxy(&format!(".{host}"));
        }
        let proxy = builder.build().map_err(invalid)?;
        match proxy.protocol() {
            // A redirect may lead from an exception to another host.
            ProxyProtocol::Http | ProxyProtocol::Https => Ok(Some(proxy)),
            _ if endpoint.parse().is_ok_and(|uri| proxy.is_no_proxy(&uri)) => Ok(None),
            _ => Err(refusal("names a SOCKS proxy; set https_proxy to an HTTP proxy")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::scratch::assert_refused;

    fn chosen(endpoint: &str, variables: &[(&str, &str)]) -> Result<Option<Proxy>> {
        let text = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        Setting::find(endpoint, text).map_or(Ok(None), |setting| setting.open(endpoint))
    }

    #[test]
    fn the_scheme_chooses_and_exceptions_cover_subdomains() {
        let variables = [
            ("all_proxy", "socks5://a.test:1"),
            ("HTTPS_PROXY", "http://me:p%40ss@b.test:2"),
            ("no_proxy", "localhost, inner.test"),
        ];
        let proxy = chosen("https://hub.test", &variables).unwrap().unwrap();
        assert_eq!((proxy.host(), proxy.port(), proxy.password()), ("b.test", 2, Some("p@ss")));
        for endpoint in ["https://inner.test", "https://hub.inner.test"] {
            let proxy = chosen(endpoint, &variables).unwrap().unwrap();
            assert!(proxy.is_no_proxy(&endpoint.parse().unwrap()), "{endpoint}");
        }
        assert!(chosen("http://localhost:80", &variables).unwrap().is_none());
        assert!(chosen("http://hub.test", &variables[1..]).unwrap().is_none());
        assert_refused(chosen("http://hub.test", &variables), &["all_proxy names a SOCKS proxy"]);
        assert_refused(chosen("https://hub.test", &[("https_proxy", "a b")]), &["https_proxy is"]);
    }
}
