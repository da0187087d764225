//! Debian's rsyslog on loopback, with one port for TCP and one for TLS.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use veil_tests::{Outcome, Running, checkout, free_port};

/// An authority, and from it a certificate for the server and one for the client.
const MAKE_CERTIFICATES: &str = r#"
    new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    $new -subj /CN=ca -keyout ca.key -out ca.pem
    $new -subj /CN=other -keyout other.key -out other.pem
    for name in server client; do
        $new -subj /CN=$name -keyout $name.key -out $name.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
    done"#;

pub struct Rsyslog {
    folder: PathBuf,
    pub tcp_port: u16,
    pub tls_port: u16,
    process: Option<Running>,
    starts: usize,
}

impl Rsyslog {
    pub fn new(folder: &Path) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-ec", MAKE_CERTIFICATES]).current_dir(folder);
        Outcome::of(shell).success();
        Self {
            folder: folder.into(),
            tcp_port: free_port(),
            tls_port: free_port(),
            process: None,
            starts: 0,
        }
    }

    /// Each start writes files of its own, since a kill can leave half a line.
    pub fn start(&mut self) {
        self.starts += 1;
        let (folder, start) = (self.folder.display(), self.starts);
        let config = format!(
            r#"global(workDirectory="{folder}" defaultNetstreamDriverCAFile="{folder}/ca.pem"
                defaultNetstreamDriverCertFile="{folder}/server.pem"
                defaultNetstreamDriverKeyFile="{folder}/server.key")
            module(load="imtcp")
            template(name="line" type="string" string="%hostname% %msg%\n")
            ruleset(name="tcp") {{ action(type="omfile" file="{folder}/tcp.{start}" template="line") }}
            ruleset(name="tls") {{ action(type="omfile" file="{folder}/tls.{start}" template="line") }}
            input(type="imtcp" address="127.0.0.1" port="{}" ruleset="tcp")
            input(type="imtcp" address="127.0.0.1" port="{}" ruleset="tls" streamDriver.name="ossl"
                streamDriver.mode="1" streamDriver.authMode="x509/certvalid")
            action(type="omfile" file="{folder}/rsyslog.log")
            "#,
            self.tcp_port, self.tls_port
        );
        fs::write(self.folder.join("rsyslog.conf"), config).unwrap();
        let programs = checkout().join("target/veil-test/rsyslog");
        let mut rsyslog = Command::new(programs.join("rsyslogd"));
        rsyslog.env("LD_LIBRARY_PATH", &programs);
        rsyslog.args(["-n", "-iNONE", &format!("-M{}/", programs.display()), "-f"]);
        rsyslog.arg(self.folder.join("rsyslog.conf"));
        self.process = Some(Running::start(rsyslog));
    }

    pub fn process(&self) -> &Running {
        self.process.as_ref().unwrap()
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// The events that it has stored from `tcp` or `tls`, with the parts of long ones joined.
    pub fn events(&self, input: &str) -> Vec<Value> {
        let (mut events, mut long) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for start in 1..=self.starts {
            let text = fs::read_to_string(self.folder.join(format!("{input}.{start}")))
                .unwrap_or_default();
            for line in text.split_inclusive('\n').filter(|it| it.ends_with('\n')) {
                let (host, message) = line.split_once(' ').unwrap();
                let mut event: Value = serde_json::from_str(message).unwrap();
                if let Some(part) = event["part"].as_u64() {
                    let parts = long.entry(event["id"].to_string()).or_default();
                    parts.insert(part, event["text"].as_str().unwrap().to_owned());
                    if event["parts"] != parts.len() {
                        continue;
                    }
                    event =
                        serde_json::from_str(&String::from_iter(parts.values().cloned())).unwrap();
                }
                assert_eq!(host, event["node"].as_str().unwrap_or("-"));
                events.push(event);
            }
        }
        events
    }
}
