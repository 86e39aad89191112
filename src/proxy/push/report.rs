//! Refusing a push in git's own protocol, so that git prints the reason beside each ref.

use super::commands::{MAX_PACKET, Push};

pub const CONTENT_TYPE: &str = "application/x-git-receive-pack-result";
const FLUSH: &[u8] = b"0000";
/// What fits into a packet of the smaller side band, after its length and its band.
const BAND_BYTES: usize = 995;

fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let mut content = parts.concat();
    content.truncate(MAX_PACKET - 4);
    [format!("{:04x}", content.len() + 4).into_bytes(), content].concat()
}

/// The answer that rejects each command, for its reason. None if the client would not read one.
pub fn rejection<'a>(push: &Push, reasons: impl Iterator<Item = &'a str>) -> Option<Vec<u8>> {
    if !push.has("report-status") && !push.has("report-status-v2") {
        return None;
    }
    let mut report = packet(&[b"unpack ok\n"]);
    for (command, reason) in push.commands.iter().zip(reasons) {
        let line = format!("ng {} {}{reason}\n", command.name, crate::proxy::BODY_PREFIX);
        report.extend(packet(&[line.as_bytes()]));
    }
    report.extend(FLUSH);
    if push.has("side-band-64k") || push.has("side-band") {
        report = report.chunks(BAND_BYTES).flat_map(|part| packet(&[&[1], part])).collect();
        report.extend(FLUSH);
    }
    Some(report)
}
