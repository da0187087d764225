use std::fs;

use super::*;

const SAMPLE: &str = include_str!("../../tests/samples/veil-1.toml");

fn parse(text: &str, overrides: &[&str]) -> Result<Config> {
    let overrides: Vec<_> = overrides.iter().map(|it| it.parse().unwrap()).collect();
    Config::parse(Path::new("veil.toml"), text, &overrides)
}

#[test]
fn version_1_keeps_its_meaning() {
    let config = parse(SAMPLE, &[]).unwrap();
    assert_eq!(
        config.settings(),
        [
            "guest.host_access=true",
            "log.enabled=true",
            "log.size=5368709120",
            "log.mode=polled",
            "log.when_full=halt",
            "log.delay_ms=25",
            "log.spin_us=50",
            "log.strict_calls=42,257",
            "kci.enabled=true",
            &format!("kci.deny={}", "ab".repeat(48)),
            "enc.enabled=true",
            "handover.enabled=true",
            "counter.name=a b",
            "counter.step=2",
            "other.enabled=false",
        ]
    );
    assert_eq!(
        config.command_line(""),
        "console=ttyS0 panic=-1 quiet no_timer_check tsc=reliable audit=1 audit_backlog_limit=8192 \
         veil.kci=1 loglevel=7 mitigations=auto veil.host_access=1"
    );
    assert_eq!(
        (config.service_memory(), config.service_cpus()),
        (
            (5 << 30) + KCI_MEMORY + ENC_MEMORY + HANDOVER_MEMORY + 8192,
            1
        )
    );
    assert_eq!(config.guest.run, "auditctl -e 1\nexec /srv/start\n");
    assert_eq!(config.keys.readers.0, [Path::new("siem.pub")]);
    assert!(config.policy.debug && config.policy.min_tcb.fmc == Some(1));
}

#[test]
fn the_template_has_the_defaults_but_for_host_access_and_rules() {
    let bare = parse("version = 1", &[]).unwrap();
    assert!(bare.command_line("").ends_with(" veil.host_access=0"));
    assert!(bare.settings().contains(&"log.when_full=block".into()));
    assert!(bare.log.has_default_rules());
    assert!(
        !parse("version = 1", &["log.rules="])
            .unwrap()
            .log
            .has_default_rules()
    );
    let overrides = ["guest.host_access=true", "log.rules=audit.rules"];
    assert_eq!(
        parse(TEMPLATE, &[]).unwrap(),
        parse("version = 1", &overrides).unwrap()
    );
}

#[test]
fn the_templates_examples_work_once_uncommented() {
    let is_example = |line: &str| line.starts_with('#') && !line.starts_with("# ");
    let lines = TEMPLATE
        .lines()
        .map(|line| if is_example(line) { &line[1..] } else { line });
    let config = parse(&lines.collect::<Vec<_>>().join("\n"), &[]).unwrap();
    assert_eq!(config.firmware.memory.0, 4 << 20);
}

#[test]
fn a_service_that_is_off_takes_nothing() {
    let off = [
        "log.enabled=false",
        "kci.enabled=false",
        "enc.enabled=false",
        "handover.enabled=false",
    ];
    let config = parse(SAMPLE, &off).unwrap();
    assert_eq!((config.service_memory(), config.service_cpus()), (8192, 0));
    assert!(!config.command_line("").contains("audit"));
    assert!(config.command_line("").contains(" veil.kci=0 "));
}

#[test]
fn crlf_and_a_byte_order_mark_change_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"))).unwrap();
    assert_eq!(
        Config::load(Some(file.path()), &[]).unwrap(),
        parse(SAMPLE, &[]).unwrap()
    );

    fs::write(&file, b"version = 1\n# caf\xe9\n").unwrap();
    let message = Config::load(Some(file.path()), &[])
        .unwrap_err()
        .to_string();
    assert!(message.ends_with(":2: not UTF-8 text"), "{message}");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (table, line, cause) in [
        ("log", "mode = strict", "quoted"),
        ("log", "mode = \"fast\"", "`strict`, `polled`, `batched`"),
        ("log", "sise = \"1M\"", "unknown field `sise`"),
        ("log", "size = \"1023K\"", "from 1M to 1T"),
        ("log", "size = \"1.5G\"", "whole number"),
        ("log", "size = -1", "whole number"),
        ("log", "batch_delay_ms = 0", "from 1 to 60000"),
        (
            "log",
            "strict_calls = [\"opnat\"]",
            "no system call \"opnat\"",
        ),
        ("guest", "host_access = \"no\"", "expected a boolean"),
        (
            "guest",
            "command_line = \"veil.host_access=1\"",
            "guest.host_access alone",
        ),
        ("guest", "command_line = 'a=\"b'", "never closed"),
        ("guest", "command_line = \"a\\u0000b\"", "control character"),
        (
            "keys",
            "readers = ['1','2','3','4','5','6','7','8','9']",
            "room for 8",
        ),
        ("guest", "command_line = 'veil.kci=0'", "kci.enabled alone"),
        ("kci", "certificates = 'a.crt'", "expected a sequence"),
        ("kci", "deny = ['ext4']", "96 hex digits"),
        (
            "firmware",
            "settings = { kci.deny = '' }",
            "the table [kci]",
        ),
        ("policy", "min_tcb = { ucode = 1 }", "unknown field `ucode`"),
        (
            "firmware",
            "settings = { guest.host_access = false }",
            "belongs in the table [guest]",
        ),
        (
            "firmware",
            "settings = { a = \"1\\nlog.enabled=false\" }",
            "one line of text",
        ),
        ("firmware", "settings = { \"a=b\" = 1 }", "must be named by"),
    ] {
        let error = parse(&format!("version = 1\n[{table}]\n{line}\n"), &[]).unwrap_err();
        let message = error.to_string();
        assert!(
            message.starts_with("veil.toml:3:") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn the_version_is_checked_before_the_keys() {
    let cause = |text| parse(text, &[]).unwrap_err().to_string();
    assert!(cause("").contains("`version = 1`"));
    assert!(
        cause("a = 1\nversion = 2").starts_with("veil.toml:2:11: this release reads version 1")
    );
}

#[test]
fn an_override_needs_no_quotes_and_the_last_one_counts() {
    let overrides = [
        "log.mode=polled",
        "log.mode=\"batched\"",
        "log.size=2 MiB",
        "log.strict_calls=read, write",
        "guest.run=true",
        "keys.readers=a.pub",
        "policy.min_tcb.snp=8",
        "firmware.settings.counter.step=3",
        "firmware.settings.counter.name=x=y",
    ];
    let config = parse(SAMPLE, &overrides).unwrap();
    assert_eq!(
        (config.log.mode, config.log.size.0),
        (Mode::Batched, 2 << 20)
    );
    assert_eq!(
        (config.guest.run.as_str(), config.policy.min_tcb.snp),
        ("true", 8)
    );
    assert_eq!(config.keys.readers.0, [Path::new("a.pub")]);
    for setting in ["log.strict_calls=0,1", "counter.step=3", "counter.name=x=y"] {
        assert!(config.settings().contains(&setting.into()), "{setting}");
    }
}

#[test]
fn a_wrong_override_is_named() {
    for (change, cause) in [
        ("log.mod=polled", "unknown field `mod`"),
        ("log.mode=fast", "unknown variant `fast`"),
        ("log.batch_delay_ms=0", "from 1 to 60000"),
        ("log.strict_calls=read,wrte", "no system call \"wrte\""),
        ("log=", "expected a table"),
        ("guest=true", "expected a table"),
        ("guest.host_access=yes", "expected a boolean"),
    ] {
        let message = parse(SAMPLE, &[change]).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("--set {change}: ")) && message.contains(cause),
            "{message}"
        );
    }
    assert!("log.mode".parse::<Override>().is_err() && "log..mode=1".parse::<Override>().is_err());
}

#[test]
fn a_secret_goes_to_linux_only_if_it_says_so() {
    let secrets = |tables: &str| parse(&format!("version = 1\nsecret = [{tables}]"), &[]);
    let for_linux = |name| format!("{{ name = '{name}', linux = true }},");
    let both = secrets(&(for_linux("a") + "{ name = 'a', enclave = 'm' }"));
    let enclaves = Vec::from_iter(both.unwrap().secret.0.into_iter().map(|it| it.enclave));
    assert_eq!(enclaves, [None, Some("m".into())]);
    let many = (0..33).map(|it| format!("{{ name = '{it}', linux = true }},"));
    for (tables, cause) in [
        ("{ name = 'a', file = 'f' }".into(), "either `enclave` or"),
        (
            "{ name = 'a', enclave = 'm', linux = true }".into(),
            "either",
        ),
        (for_linux("../a"), "letters, digits"),
        (for_linux("a").repeat(2), "two secrets"),
        (String::from_iter(many), "at most 32"),
    ] {
        let message = secrets(&tables).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
