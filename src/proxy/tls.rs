//! TLS: the root certificates that servers are verified against, and the run's own certificate authority.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

use crate::error::{Result, error, reason};
use crate::paths::inside::INSIDE_CERTIFICATES;
use crate::policy::egress::CERTIFICATE_VARIABLES;
use crate::policy::host::{Host, Target};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Where the distributions keep their trusted certificates. A variable adds to the first that exists.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

const MAX_BUNDLE_BYTES: u64 = 64 << 20;

type Failure = Box<dyn std::error::Error>;

#[derive(Default)]
pub struct Trust {
    issuer: Option<Issuer<'static, KeyPair>>,
    authority: Option<CertificateDer<'static>>,
    /// Each has a certificate of that authority for its host.
    acceptors: BTreeMap<Host, TlsAcceptor>,
    /// The host's store. It is parsed at first use, because a run that only tunnels never needs it.
    bundle: Option<File>,
    /// The roots from all other sources.
    loaded: Vec<CertificateDer<'static>>,
    roots: OnceCell<Vec<CertificateDer<'static>>>,
    connector: OnceCell<TlsConnector>,
}

impl Trust {
    /// Reads or opens every source of root certificates, since the confined proxy cannot: the host's
    /// store, and each file that a variable names.
    pub fn open() -> Self {
        let bundle = SYSTEM_BUNDLES.iter().find_map(|path| match File::open(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            opened => opened.map_err(|cause| tracing::warn!("cannot read {path}: {}", reason(cause))).ok(),
        });
        let mut loaded = if bundle.is_none() { load_native_certs().certs } else { Vec::new() };
        let named = CERTIFICATE_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from);
        let directories = std::env::var_os("SSL_CERT_DIR").unwrap_or_default();
        let places = named.chain(std::env::split_paths(&directories)).chain([INSIDE_CERTIFICATES.into()]);
        for place in places.filter(|place| !place.as_os_str().is_empty()).collect::<BTreeSet<_>>() {
            let (file, directory) =
                if place.is_dir() { (None, Some(&*place)) } else { (Some(&*place), None) };
            let found = load_certs_from_paths(file, directory).certs;
            if found.is_empty() && place != std::path::Path::new(INSIDE_CERTIFICATES) {
                tracing::warn!("no certificate could be read from {}", crate::text::show(&place));
            }
            loaded.extend(found);
        }
        Self { bundle, loaded, ..Self::default() }
    }

    fn roots(&self) -> &[CertificateDer<'static>] {
        self.roots.get_or_init(|| {
            let mut roots = Vec::new();
            if let Some(bundle) = &self.bundle {
                let pem = crate::file::read_from(bundle, 0, MAX_BUNDLE_BYTES).unwrap_or_default();
                roots.extend(CertificateDer::pem_slice_iter(&pem).flatten());
                if roots.is_empty() {
                    tracing::warn!("no certificate could be read from the host's trust store");
                }
            }
            roots.extend(self.loaded.iter().cloned());
            roots.sort_unstable_by(|a, b| a[..].cmp(b));
            roots.dedup();
            roots
        })
    }

    /// The certificates are encoded again rather than copied, so a private key in the same file stays outside.
    /// `files` are for the command alone to trust.
    pub fn pem(&self, files: impl Iterator<Item = impl AsRef<std::path::Path>>) -> Vec<u8> {
        let own: Vec<_> =
            files.flat_map(|file| load_certs_from_paths(Some(file.as_ref()), None).certs).collect();
        let mut pem = Vec::new();
        for certificate in self.authority.iter().chain(self.roots()).chain(&own) {
            pem.extend(b"-----BEGIN CERTIFICATE-----\n");
            for line in certificate.chunks(48) {
                pem.extend(BASE64_STANDARD.encode(line).bytes().chain(*b"\n"));
            }
            pem.extend(b"-----END CERTIFICATE-----\n");
        }
        pem
    }

    pub fn impersonate(&mut self, host: &Host) -> Result<()> {
        if !self.acceptors.contains_key(host) {
            let issued = self.issue(host);
            let acceptor = issued.map_err(|cause| error!("cannot make a certificate for {host}: {cause}"))?;
            self.acceptors.insert(host.clone(), acceptor);
        }
        Ok(())
    }

    pub fn acceptor(&self, host: &Host) -> Option<&TlsAcceptor> {
        self.acceptors.get(host)
    }

    fn issue(&mut self, host: &Host) -> Result<TlsAcceptor, Failure> {
        let issuer = match &self.issuer {
            Some(issuer) => issuer,
            None => {
                // A sub-agent trusts several of these, and some programs tell them apart by name alone.
                let name = format!(
                    "sandbox-run, for one run, {}",
                    humantime::format_rfc3339_nanos(SystemTime::now())
                );
                let (mut params, key) = (parameters(&name, Vec::new())?, KeyPair::generate()?);
                params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
                params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
                self.authority = Some(params.self_signed(&key)?.into());
                self.issuer.insert(Issuer::new(params, key))
            }
        };
        let (mut params, key) = (parameters("sandbox-run proxy", vec![host.bare()])?, KeyPair::generate()?);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, issuer)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key.into())?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(Arc::new(config).into())
    }

    /// After this no further certificate can be made, by anyone.
    pub fn forget_key(&mut self) {
        self.issuer = None;
    }

    /// Verifies the real server.
    pub async fn connect(
        &self,
        target: &Target,
        stream: TcpStream,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let connector = self.connector.get_or_init(|| {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(self.roots().iter().cloned());
            let builder =
                ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
            Arc::new(
                builder
                    .expect("ring has the default versions")
                    .with_root_certificates(store)
                    .with_no_client_auth(),
            )
            .into()
        });
        connector.connect(ServerName::try_from(target.host.bare()).map_err(io::Error::other)?, stream).await
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, which the manual says")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn parameters(name: &str, hosts: Vec<String>) -> Result<CertificateParams, Failure> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    // Chromium accepts no longer life.
    (params.not_before, params.not_after) =
        ((SystemTime::now() - DAY).into(), (SystemTime::now() + 395 * DAY).into());
    Ok(params)
}
