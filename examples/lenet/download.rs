//! Fetches the files of MNIST that a folder lacks.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
use ureq::{Agent, Proxy};

use crate::mnist::{self, FILES};
use crate::{idx, progress};

/// Tried in order.
pub const MIRRORS: [&str; 2] = [
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
];

/// The SHA-256 of each of [`FILES`] once unpacked, which no repacking changes.
pub const DIGESTS: [&str; 4] = [
    "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
];

/// No file is this large, packed or not.
const MAX_BYTES: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Downloader {
    agent: Agent,
    mirrors: Vec<String>,
}

impl Downloader {
    pub fn new(mirrors: Vec<String>, proxy: Option<Proxy>) -> Self {
        #[expect(deprecated, reason = "public files with known digests need no post-quantum TLS")]
        let provider = rustls::crypto::ring::default_provider();
        // This fails only when a provider is already installed.
        let _ = provider.install_default();
        let config = Agent::config_builder()
            .proxy(proxy)
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .build();
        Self { agent: config.into(), mirrors }
    }

    /// Leaves under `root` four files with these digests. A file that is there is never replaced.
    pub fn complete(&self, root: &Path, digests: [&str; 4]) -> Result<()> {
        let folder = mnist::folder_under(root);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        for (name, digest) in FILES.into_iter().zip(digests) {
            if let Some(path) = mnist::find(&folder, name) {
                let check = || verify(&fs::read(&path)?, digest);
                check().with_context(|| {
                    format!("{} is not MNIST's; remove it to download it again", path.display())
                })?;
            } else {
                let name = format!("{name}.gz");
                let path = folder.join(&name);
                write_whole(&path, &self.fetch_from_any(&name, digest)?)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn fetch_from_any(&self, name: &str, digest: &str) -> Result<Vec<u8>> {
        let mut failures = String::new();
        for mirror in &self.mirrors {
            let url = format!("{}/{name}", mirror.trim_end_matches('/'));
            match self.fetch(&url, digest) {
                Ok(file) => return Ok(file),
                Err(error) => failures += &format!("\n  {url}: {error:#}"),
            }
        }
        bail!("cannot download {name}:{failures}")
    }

    fn fetch(&self, url: &str, digest: &str) -> Result<Vec<u8>> {
        eprintln!("Downloading {url}");
        let body = self.agent.get(url).call()?.into_body();
        let bar = progress::bytes(body.content_length());
        let mut file = Vec::new();
        bar.wrap_read(body.into_with_config().limit(MAX_BYTES).reader()).read_to_end(&mut file)?;
        verify(&file, digest)?;
        Ok(file)
    }
}

fn verify(file: &[u8], expected: &str) -> Result<()> {
    let mut contents = Vec::new();
    idx::unpacked(file)
        .and_then(|source| Ok(source.take(MAX_BYTES).read_to_end(&mut contents)?))
        .context("cannot unpack it")?;
    let actual = format!("{:x}", Sha256::digest(contents));
    ensure!(actual == expected, "expected the SHA-256 {expected}, got {actual}");
    Ok(())
}

/// Writes by renaming, so that an interrupted run leaves no cut file under the real name.
fn write_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    let partial = path.with_extension(format!("{}.partial", std::process::id()));
    fs::write(&partial, contents).and_then(|()| fs::rename(&partial, path)).inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::mpsc::{self, Receiver};
    use std::thread;

    use tempfile::TempDir;

    use super::*;
    use crate::fixtures::{assert_fails_with, gzip, tiny_mnist};
    use crate::mnist::Mnist;

    /// Turns the right contents of a file into a whole HTTP response.
    type Behaviour = fn(&[u8]) -> Vec<u8>;

    const HONEST: Behaviour = |file| response("200 OK", &gzip(file));
    const FAULTS: [(Behaviour, &str); 5] = [
        (|_| response("404 Not Found", b""), "404"),
        (|_| response("200 OK", b"<html>Please sign in</html>"), "expected the SHA-256"),
        (|file| HONEST(&[file, &[0]].concat()), "expected the SHA-256"),
        (|file| response("200 OK", &gzip(file)[..20]), "cannot unpack"),
        (|file| HONEST(file).split_last().unwrap().1.to_vec(), "disconnected"),
    ];

    fn response(status: &str, body: &[u8]) -> Vec<u8> {
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        [head.as_bytes(), body].concat()
    }

    /// Serves the tiny set on loopback. Returns its address, and the names that it is asked for.
    fn serve(behaviour: Behaviour) -> (String, Receiver<&'static str>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}/mnist/", listener.local_addr().unwrap());
        let (log, requests) = mpsc::channel();
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let is_asked_for = |name| head[0] == format!("GET /mnist/{name}.gz HTTP/1.1");
                let index = FILES.into_iter().position(is_asked_for).unwrap();
                let _ = log.send(FILES[index]);
                stream.write_all(&behaviour(&tiny_mnist()[index])).unwrap();
            }
        });
        (address, requests)
    }

    fn download(root: &Path, mirrors: Vec<String>) -> Result<()> {
        let digests = tiny_mnist().map(|file| format!("{:x}", Sha256::digest(file)));
        Downloader::new(mirrors, None).complete(root, digests.each_ref().map(String::as_str))
    }

    #[test]
    fn fetches_only_what_is_missing() {
        let scratch = TempDir::new().unwrap();
        let root = scratch.path().join("new/folder");
        let (mirror, requests) = serve(HONEST);
        download(&root, vec![mirror.clone()]).unwrap();
        assert_eq!(Vec::from_iter(requests.try_iter()), FILES);

        fs::remove_file(mnist::find(&root, FILES[3]).unwrap()).unwrap();
        download(&root, vec![mirror]).unwrap();
        assert_eq!(Vec::from_iter(requests.try_iter()), [FILES[3]]);
        assert_eq!(Mnist::load(&root).unwrap().test.labels, [4, 5]);
        assert_eq!(fs::read_dir(root).unwrap().count(), FILES.len());
    }

    #[test]
    fn a_bad_download_is_reported_and_leaves_nothing() {
        for (behaviour, reason) in FAULTS {
            let root = TempDir::new().unwrap();
            let (mirror, _) = serve(behaviour);
            let result = download(root.path(), vec![mirror.clone()]);
            assert_fails_with(result, &[&format!("{mirror}{}.gz", FILES[0]), reason]);
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
        }
    }

    #[test]
    fn falls_back_to_the_next_mirror() {
        let root = TempDir::new().unwrap();
        let behaviours = FAULTS.into_iter().map(|(behaviour, _)| behaviour).chain([HONEST]);
        download(root.path(), behaviours.map(|behaviour| serve(behaviour).0).collect()).unwrap();
        assert_eq!(Mnist::load(root.path()).unwrap().train.labels, [1, 2, 3]);
    }

    #[test]
    fn never_replaces_a_file() {
        let root = TempDir::new().unwrap();
        let path = root.path().join(format!("{}.gz", FILES[0]));
        fs::write(&path, "another data set").unwrap();
        let result = download(root.path(), vec![serve(HONEST).0]);
        assert_fails_with(result, &[path.to_str().unwrap(), "is not MNIST's"]);
        assert_eq!(fs::read_to_string(path).unwrap(), "another data set");
    }
}
