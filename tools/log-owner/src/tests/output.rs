use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use veil_abi::log::{LOG_TYPE_ADDRESS, LOG_TYPE_ARGV, LOG_TYPE_CALL};
use veil_service::{Event, Service};

use super::{TestVm, USER};
use crate::fetch::{Fetcher, Keeper};
use crate::output::{Format, Printer, Style};

const SYSCALL: u16 = 1300;
const PATH: u16 = 1302;
const EXECVE: u16 = 1309;
const EOE: u16 = 1320;
const PROCTITLE: u16 = 1327;

fn ahead(vm: &mut TestVm, format: Format) -> String {
    let (mut out, ahead, node) = (Vec::new(), true, None);
    let style = Style {
        format,
        ahead,
        node,
    };
    let mut fetcher = Fetcher::new(Printer::new(style, &mut out), Keeper::Nobody);
    fetcher.attach(vm).unwrap();
    fetcher.fetch(vm, Duration::ZERO).unwrap();
    fetcher.close().unwrap();
    String::from_utf8(out).unwrap()
}

fn events(vm: &mut TestVm) -> Vec<Value> {
    let text = ahead(vm, Format::Jsonl);
    let lines = text.lines();
    lines.map(|l| serde_json::from_str(l).unwrap()).collect()
}

#[test]
fn raw_lines_are_auditds() {
    let mut vm = TestVm::boot(1);
    vm.record(LOG_TYPE_CALL, 7, "veil=call");
    vm.record(1315, 7, "mqdes=3 ");
    vm.record(EOE, 7, "");
    vm.record(USER, 8, "msg='caf\u{e9}\ntwo'");
    assert_eq!(
        ahead(&mut vm, Format::Audit),
        "type=UNKNOWN[1390] msg=audit(1700000000.050:7): veil=call\n\
         type=MQ_GETSETATTR msg=audit(1700000000.050:7): mqdes=3\n\
         type=USER msg=audit(1700000000.050:8): msg='caf\u{e9} two'\n"
    );
}

#[test]
fn any_bytes_make_one_line_with_no_control_codes() {
    let (mut vm, mut rng) = (TestVm::boot(1), Rng::with_seed(1));
    let pieces: [&[u8]; 16] = [
        b"\n",
        b"\r",
        b"\x1b[2J",
        b"\x1d",
        b"\0",
        b"\x7f",
        b"\xc2\x9b",
        b"\xe2\x80\xa8",
        b"\xff",
        b" ",
        b"=",
        b"\"",
        b"msg='",
        b"'",
        b" a1[1]=00 saddr=0200",
        b"\ntype=UNKNOWN[1290] ",
    ];
    for serial in 0..300 {
        let count = rng.usize(..[20, 1500][serial as usize % 2]);
        let body: Vec<_> = (0..count).map(|_| pieces[rng.usize(..16)]).collect();
        match serial % 3 {
            0 => vm.append(rng.u16(1300..), 0, &body.concat()),
            _ => vm.record([USER, EXECVE][rng.usize(..2)], serial, body.concat()),
        }
    }
    for format in [Format::Audit, Format::Jsonl] {
        let text = vm.fetch(format);
        assert_eq!(text.lines().count(), 300);
        assert!(text.bytes().all(|b| matches!(b, b'\n' | b' '..=b'~')));
    }
    for line in vm.fetch(Format::Audit).lines() {
        assert!(!line.starts_with("type=UNKNOWN[1290]") && line.len() < 8970);
    }
    assert!(events(&mut vm).iter().all(|e| e["origin"] == "linux"));
}

#[test]
fn json_joins_the_records_of_interleaved_events() {
    let mut vm = TestVm::boot(1);
    vm.record(LOG_TYPE_CALL, 1, "arch=c000003e entry_syscall=42 pid=9");
    vm.record(
        LOG_TYPE_ADDRESS,
        1,
        "saddr=020001BB0A0000010000000000000000",
    );
    vm.record(LOG_TYPE_CALL, 2, "arch=c000003e entry_syscall=59");
    vm.record(
        LOG_TYPE_ARGV,
        2,
        r#"argc=3 arg0="date" arg1="" arg2[0]=61C3"#,
    );
    vm.record(LOG_TYPE_ARGV, 2, r#"arg2[1]=A920 arg2[2]="z""#);
    vm.record(
        SYSCALL,
        2,
        r#"syscall=59 a0=10 exit=-2 comm="12" key=(null)"#,
    );
    vm.record(PATH, 2, "name=610AFF");
    vm.record(PROCTITLE, 2, "proctitle=64617465002B2564");
    vm.record(EOE, 2, "");

    let [exec, connect] = &events(&mut vm)[..] else {
        panic!("there should be two events");
    };
    assert_eq!(exec["argv"], json!(["date", "", "a\u{e9} z"]));
    assert_eq!(
        [&exec["syscall"], &exec["time"]],
        ["execve", "1700000000.050"]
    );
    let fields = |index: usize| &exec["records"][index]["fields"];
    let expected = json!({ "syscall": 59, "a0": "10", "exit": -2, "comm": "12", "key": null });
    assert_eq!(fields(3), &expected);
    assert_eq!(fields(4)["name"], json!({ "hex": "610aff" }));
    assert_eq!(fields(5)["proctitle"], json!(["date", "+%d"]));
    assert_eq!([&exec["complete"], &connect["complete"]], [true, false]);
    assert_eq!(connect["address"], "10.0.0.1:443");
}

#[test]
fn json_keeps_what_is_not_a_field_and_what_a_message_imitates() {
    let mut vm = TestVm::boot(1);
    vm.record(USER, 1, "uid=5 msg='x' uid=0 \x1d\n'");
    vm.record(USER, 2, "avc: denied a=1 a=2");
    vm.log.observe(&Event {
        source: "host",
        fields: format_args!("op=refused"),
    });
    let events = events(&mut vm);
    let record = |index: usize| &events[index]["records"][0];
    assert_eq!(
        record(0)["fields"],
        json!({ "uid": 5, "msg": "x' uid=0 \x1d\n" })
    );
    assert_eq!(record(1)["text"], "avc: denied a=1 a=2");
    assert_eq!(
        [&events[2]["origin"], &record(2)["type"]],
        ["vmpl1", "VEIL_EVENT"]
    );
}

#[test]
fn a_patient_fetch_waits_for_the_result_of_a_call() {
    let (mut vm, mut out) = (TestVm::boot(1), Vec::new());
    let mut fetcher = Fetcher::new(Printer::new(Format::Jsonl, &mut out), Keeper::Nobody);
    fetcher.attach(&mut vm).unwrap();
    for kind in [PATH, SYSCALL, EOE] {
        vm.record(kind, 1, "");
        assert!(fetcher.fetch(&mut vm, Duration::MAX).unwrap());
    }
    assert!(!fetcher.fetch(&mut vm, Duration::MAX).unwrap());
    fetcher.close().unwrap();
    let event: Value = serde_json::from_slice(&out).unwrap();
    assert_eq!(event["records"].as_array().unwrap().len(), 2);
}
