//! The certificates that the command is to trust, for Java, which reads no PEM.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha1::{Digest, Sha1};

use super::Policy;
use crate::paths::RealPath;
use crate::paths::inside::INSIDE_CERTIFICATES;
use crate::protocol::plan::{Action, Step};

const STORE: &str = "/dev/sandbox-run/certificates.jks";
/// The password of every JDK's own store. It guards nothing.
const PASSWORD: &str = "changeit";

/// `JAVA_TOOL_OPTIONS`. Of two values for a property the last wins, so the user's `own` stay in force.
pub fn options(own: Option<&str>) -> String {
    let ours = format!("-Djavax.net.ssl.trustStore={STORE}");
    let own = own.unwrap_or_default();
    format!("{ours} {}", own.strip_prefix(&ours).unwrap_or(own).trim()).trim_end().to_owned()
}

/// Makes the store, if the run has certificates of its own.
pub fn step(policy: &Policy) -> Option<Step> {
    let (pem, _) = policy.authority.substitutes.get(Path::new(INSIDE_CERTIFICATES))?;
    // The proxy has written it, so every other part between the dashes is a certificate.
    let pem = String::from_utf8_lossy(pem);
    let bodies = pem.split("-----").skip(2).step_by(4);
    let certificates: Vec<_> =
        bodies.flat_map(|body| BASE64_STANDARD.decode(body.replace('\n', ""))).collect();
    Some(Step { path: RealPath::new(STORE), action: Action::File(key_store(&certificates)), rule: None })
}

/// In the JKS format, which every version of Java reads whatever type it expects.
fn key_store(certificates: &[Vec<u8>]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        let (date, length) = (0u64.to_be_bytes(), (certificate.len() as u32).to_be_bytes());
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend([&text(&alias.to_string())[..], &date, &text("X.509"), &length, certificate].concat());
    }
    let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let digest = Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&store);
    store.extend(digest.finalize());
    store
}
