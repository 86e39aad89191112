//! Telling the requests of git and Git LFS from those of a forge's API.

use super::request::{Request, ambiguity, decode};
use crate::policy::host::Host;

pub const READS: [&str; 3] = ["GET", "HEAD", "OPTIONS"];

/// These hold no repositories. A run often has a credential for one beside that for its git server.
const MODEL_APIS: [&str; 5] = [
    "api.anthropic.com",
    "api.deepseek.com",
    "api.openai.com",
    "generativelanguage.googleapis.com",
    "openrouter.ai",
];

pub fn may_serve_git(host: &Host) -> bool {
    !matches!(host, Host::Name(name) if MODEL_APIS.contains(&name.as_str()))
}

/// An API call can end in any name, as one that creates a file does, and can take its arguments from the
/// query. So the path's end alone does not make a request git's.
pub fn is_read_or_git(request: &Request<'_>) -> bool {
    let Request { method, path, has_query, content_type } = *request;
    if READS.contains(&method) {
        return true;
    }
    let is_service = |name: &str| {
        path.ends_with(&format!("/{name}")) && content_type == format!("application/x-{name}-request")
    };
    let is_git = method == "POST"
        && ["git-upload-pack", "git-upload-archive", "git-receive-pack"].into_iter().any(is_service);
    !has_query && ambiguity(path).is_none() && (is_git || is_lfs(method, path))
}

/// Its bodies are JSON or any file, which an API would read too, so the path must not lead into one.
fn is_lfs(method: &str, path: &str) -> bool {
    let path = String::from_utf8_lossy(&decode(path.as_bytes())).to_ascii_lowercase();
    let Some((repository, rest)) =
        [".git/info/lfs/", ".git/gitlab-lfs/"].into_iter().find_map(|mark| path.split_once(mark))
    else {
        return false;
    };
    let owners = repository.rsplit_once('/').map_or("", |(owners, _)| owners);
    let is_api = owners.split('/').any(|part| ["api", "_apis", "rest", "repos", "-"].contains(&part));
    let is_id = |part: &str| part.len() == 64 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_call = match (method, &rest.split('/').collect::<Vec<_>>()[..]) {
        ("POST", ["objects", "batch"] | ["verify"] | ["locks", "verify"]) => true,
        ("POST", ["objects", id, "verify"]) | ("PUT", ["objects", id] | ["objects", id, _]) => is_id(id),
        _ => false,
    };
    is_call && !is_api
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_call_cannot_pass_for_git() {
        let passes = |method, url: &str, content_type| {
            let (path, has_query) = url.split_once('?').map_or((url, false), |(path, _)| (path, true));
            is_read_or_git(&Request { method, path, has_query, content_type })
        };
        let (fetch, json) = ("application/x-git-upload-pack-request", "application/json");
        assert!(passes("POST", "/a/b.git/git-upload-pack", fetch) && passes("GET", "/api/a%2fb?c", ""));
        assert!(passes("POST", "/a/api.git/info/lfs/objects/batch", json));
        assert!(passes("PUT", &format!("/a/b.git/gitlab-lfs/objects/{}/9", "0".repeat(64)), ""));
        for (method, url, content_type) in [
            ("DELETE", "/api/v1/repos/a/b/branches/main", ""),
            ("POST", "/api/v1/repos/a/b/contents/git-upload-pack", json),
            ("POST", "/api/v4/projects/1/repository/files/git-upload-pack?branch=main", fetch),
            ("POST", "/api/v1/repos/a/b/contents/c.git/info/lfs/objects/batch", json),
            ("POST", "/%61pi/v1/x/c.git/info/lfs/verify", json),
            ("POST", "/api/graphql;/git-upload-pack", fetch),
            ("PUT", "/a.git/refs/heads/main", ""),
            ("WEBSOCKET", "/", ""),
        ] {
            assert!(!passes(method, url, content_type), "{method} {url}");
        }
    }
}
