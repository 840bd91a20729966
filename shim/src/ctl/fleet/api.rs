//! Kubernetes' API server, as a pod reaches it.

use std::time::Duration;
use std::{env, fs};

use serde_json::Value;
use ureq::Agent;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};

use crate::base::error::{Context, Error, Kind, Result};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Api {
    agent: Agent,
    server: String,
    token: String,
    pub namespace: String,
}

impl Api {
    /// `server` takes the place of the cluster's service address.
    pub fn new(server: Option<&str>) -> Result<Self> {
        let read = |name| {
            fs::read_to_string(format!("{ACCOUNT}/{name}"))
                .context(format_args!("read the service account's {name}"))
        };
        let authorities = read("ca.crt")?;
        let certificate = |item: Result<PemItem<'static>, _>| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        };
        let roots: Vec<Certificate> =
            parse_pem(authorities.as_bytes()).filter_map(certificate).collect();
        #[allow(deprecated, reason = "the other provider is a large C library")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .timeout_connect(Some(TIMEOUT))
            .timeout_recv_response(Some(TIMEOUT))
            .timeout_recv_body(Some(TIMEOUT));
        let server = server
            .map_or_else(service_address, |server| Ok(server.trim_end_matches('/').into()))?;
        Ok(Self {
            agent: config.build().into(),
            server,
            token: read("token")?,
            namespace: read("namespace")?,
        })
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call("GET", path, "application/json", String::new())
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.call("POST", path, "application/json", object.to_string())
    }

    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.call("PATCH", path, "application/merge-patch+json", patch.to_string())
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.call("DELETE", path, "application/json", String::new())
    }

    fn call(&self, method: &str, path: &str, content_type: &str, body: String) -> Result<Value> {
        let call = || {
            let request = http::Request::builder()
                .method(method)
                .uri(format!("{}{path}", self.server))
                .header("authorization", format!("Bearer {}", self.token.trim()))
                .header("content-type", content_type);
            let mut response = self
                .agent
                .run(request.body(body).map_err(Error::failed)?)
                .map_err(Error::failed)?;
            let answer: Value = serde_json::from_reader(response.body_mut().as_reader())?;
            let cause = answer["message"].as_str().unwrap_or_default().to_owned();
            match response.status() {
                status if status.is_success() => Ok(answer),
                http::StatusCode::NOT_FOUND => Err(Error::new(Kind::NotFound, cause)),
                status => Err(Error::failed(format_args!("{status}: {cause}"))),
            }
        };
        call().context(format_args!("{method} {}{path}", self.server))
    }
}

fn service_address() -> Result<String> {
    let read = |name| env::var(name).map_err(Error::failed).context(name);
    let (host, port) = (read("KUBERNETES_SERVICE_HOST")?, read("KUBERNETES_SERVICE_PORT")?);
    Ok(if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}
