//! Trouble with the command's own output is never a message's failure.

use std::io::{BufRead, BufReader, Read};

use crate::consume::{first_attempt, with_messages};
use crate::{Shell, on, wait_until};

fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn rest(shell: &Shell) -> String {
    assert_eq!(shell.dead_letters("").len(), 0);
    shell.run("consume t --group g --idle-exit 300ms").ok()
}

#[test]
fn only_what_head_has_read_is_acknowledged() {
    for reader in ["head -5", "(sleep 2; head -5)"] {
        let shell = with_messages(&numbers(1..=2000));
        assert_eq!(
            shell.script(&format!("ferrybus consume t --group g | {reader}")).ok(),
            numbers(1..=5)
        );
        assert_eq!(rest(&shell), numbers(6..=2000));
    }
}

#[test]
fn a_command_whose_reader_has_gone_fails_no_message() {
    let shell = with_messages(&numbers(1..=50));
    let line = "ferrybus consume t --group g --attempts 1 --exec 'echo $(cat)' | head -1";
    assert_eq!(shell.script(line).ok(), "1\n");
    assert_eq!(rest(&shell), numbers(2..=50));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error_of_the_command_alone() {
    for exec in ["", "--exec cat"] {
        let shell = with_messages("1\n2\n");
        let line = format!("ferrybus consume t --group g --attempts 1 {exec} >/dev/full");
        shell.script(&line).fails_with(&["cannot write the output", "No space left"]);
        assert_eq!(rest(&shell), "1\n2\n");
    }
}

#[test]
fn a_reader_that_pauses_past_the_timeout_gets_each_message_once() {
    let lines = numbers(1..=3).replace('\n', &("x".repeat(100_000) + "\n"));
    for exec in ["", "--exec 'cat; echo'"] {
        let shell = with_messages(&lines);
        let consume =
            format!("ferrybus consume t --group g --attempts 1 --timeout 2s --max 3 {exec}");
        assert!(shell.script(&format!("{consume} | (sleep 4; cat)")).ok() == lines, "{exec}");
        assert_eq!(rest(&shell), "");
    }
}

#[test]
#[ignore = "needs rabbitmq"]
fn a_reader_that_pauses_for_longer_than_the_broker_lends_gets_each_message_once() {
    for exec in ["", "--timeout 3s --exec 'echo $(cat)'"] {
        let mut shell = on("amqp");
        shell.url = shell.url.map(|url| url + "&consumer_timeout=6s");
        shell.run("provision t --group g --ordered").ok();
        shell.feed("publish t --key k", numbers(1..=3)).ok();
        let line =
            format!("ferrybus consume t --group g --attempts 1 --max 3 {exec} | (sleep 8; cat)");
        assert_eq!(shell.script(&line).ok(), numbers(1..=3));
        assert_eq!(rest(&shell), "");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_during_a_stop_is_an_error_too() {
    let shell = with_messages("1\n");
    let line =
        "ferrybus consume t --group g --attempts 1 --exec 'kill $PPID; sleep 1; cat' >/dev/full";
    shell.script(line).fails_with(&["cannot write the output"]);
    assert_eq!(first_attempt(&shell), "1\n");
}

#[test]
fn a_closed_standard_error_changes_no_result() {
    let shell = with_messages("1\n2\n");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let script = "echo a word >&2; test $FERRYBUS_ATTEMPT = 2 && cat";
    let line = format!("consume t --group g --backoff 10ms --attempts 2 --max 2 --exec {script}");
    let output = shell.command(&line).stderr(writer.try_clone().unwrap()).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len(), &*rest(&shell)), (Some(0), 2, ""));
    for (line, code) in [("provision t --group h", 0), ("status t/nobody", 1)] {
        let status = shell.command(line).stderr(writer.try_clone().unwrap()).status().unwrap();
        assert_eq!(status.code(), Some(code), "{line}");
    }
}

#[test]
fn a_paused_reader_of_standard_error_holds_nothing_up() {
    let shell = with_messages(&numbers(1..=100));
    let line = "consume t --group g --max 100 --exec printf '%01999d' 0 >&2; echo $(cat)";
    let mut consumer = shell.command(line).spawn().unwrap();
    let results = BufReader::new(consumer.stdout.take().unwrap()).lines();
    let reading = std::thread::spawn(|| results.take(100).count());
    wait_until(|| reading.is_finished());
    let mut errors = String::new();
    consumer.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    assert!(consumer.wait().unwrap().success());
    assert_eq!((reading.join().unwrap(), errors.lines().count()), (100, 100));
}

#[test]
fn a_reader_of_standard_error_that_never_reads_does_not_prevent_the_exit() {
    let shell = with_messages(&numbers(1..=50));
    let line = "consume t --group g --max 50 --exec printf '%01999d' 0 >&2";
    let mut consumer = shell.command(line).spawn().unwrap();
    wait_until(|| consumer.try_wait().unwrap().is_some());
    assert!(consumer.wait().unwrap().success());
}
