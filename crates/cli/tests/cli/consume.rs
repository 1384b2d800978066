use std::process::Command;

use crate::{Shell, sqlite, wait_until};

pub fn with_messages(lines: &str) -> Shell {
    let shell = sqlite();
    shell.run("provision t --group g").ok();
    shell.feed("publish t", lines).ok();
    shell
}

fn is_gone(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().expect("it runs");
    matches!(state.stdout.trim_ascii(), [] | [b'Z', ..])
}

#[test]
fn a_command_gets_the_payload_as_input_and_the_key_as_text() {
    let shell = sqlite();
    shell.run("provision t --group g").ok();
    shell
        .feed("publish t --key-field k --header ce_id=one", r#"{"k":"$(touch x); `touch x`"}"#)
        .ok();
    let script = r#"echo "$FERRYBUS_ID $FERRYBUS_ATTEMPT $FERRYBUS_KEY $(wc -c | tr -d ' ')"; test "$FERRYBUS_ATTEMPT" = 2"#;
    let printed =
        shell.run(&format!("consume t --group g --backoff 10ms --max 1 --exec {script}")).ok();
    assert_eq!(printed, "one 1 $(touch x); `touch x` 29\none 2 $(touch x); `touch x` 29\n");
    assert!(!shell.folder.path().join("x").exists());
}

#[test]
fn max_takes_exactly_that_many() {
    let shell = with_messages("1\n2\n3\n4\n5\n");
    assert_eq!(shell.run("consume t --group g --max 2 --concurrency 8").ok().lines().count(), 2);
    assert_eq!(shell.run("consume t --group g --idle-exit 200ms").ok(), "3\n4\n5\n");
}

#[test]
fn a_command_that_ignores_its_input_and_floods_its_errors_still_ends() {
    let shell = with_messages(&"x".repeat(1 << 20));
    shell.run("consume t --group g --max 1 --exec yes | head -c 5000000 >&2; echo the end >&2; exit 65").ok();
    assert!(shell.dead_letters("")[0]["reason"].as_str().unwrap().ends_with("the end"));
}

#[test]
fn a_timeout_kills_what_the_command_started() {
    let shell = with_messages("x");
    shell.run("consume t --group g --max 1 --attempts 1 --timeout 1s --exec sleep 600 & echo $! >pid; wait").ok();
    assert_eq!(shell.dead_letters("")[0]["kind"], "timeout");
    wait_until(|| is_gone(shell.read("pid").trim()));
}

#[test]
fn a_closed_output_loses_no_message() {
    let shell = with_messages("1\n2\n");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(
        shell
            .command("consume t --group g --attempts 1")
            .stdout(writer)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(shell.run("consume t --group g --idle-exit 200ms").ok(), "1\n2\n");
}

#[test]
fn sigterm_lets_the_running_command_finish() {
    let shell = with_messages("1\n2\n");
    let mut consumer = shell
        .command("consume t --group g --exec cat >started; sleep 2; echo done >finished")
        .spawn()
        .unwrap();
    wait_until(|| shell.read("started") == "1");
    assert!(Command::new("kill").arg(consumer.id().to_string()).status().unwrap().success());
    assert!(consumer.wait().unwrap().success());
    assert_eq!(
        (shell.read("finished"), shell.run("consume t --group g --idle-exit 200ms").ok()),
        ("done\n".into(), "2\n".into())
    );
}

#[test]
fn idle_exit_waits_for_what_a_killed_consumer_held() {
    let mut shell = with_messages("1\n2\n");
    shell.url = Some("sqlite://ferrybus.db?lease=2s".to_owned());
    shell.run("consume t --group g --exec kill -9 $PPID").fails_with(&[]);
    assert_eq!(shell.run("consume t --group g --idle-exit 500ms").ok(), "1\n2\n");
}

#[test]
fn a_command_that_always_fails_is_paused_unless_a_flag_says_otherwise() {
    for (flag, has_paused) in [("--max-pause 1500ms", true), ("--no-circuit-breaker", false)] {
        let shell = with_messages(&"job\n".repeat(12));
        let run =
            shell.run(&format!("consume t --group g --attempts 1 --max 12 {flag} --exec false"));
        assert_eq!(run.err.contains("paused"), has_paused, "{}", run.err);
        assert_eq!(shell.dead_letters("").len(), 12);
    }
}

#[test]
fn a_command_and_its_children_do_not_outlive_a_consumer_that_is_killed() {
    let script = "sleep 600 & echo $$ $! >pids; wait";
    // As `timeout` does, this one makes a process group of its own.
    let in_own_group = format!("exec perl -e 'setpgrp; exec @ARGV' sh -c '{script}'");
    for (signal, script) in [("-HUP", script), ("-KILL", script), ("-KILL", &in_own_group)] {
        let shell = with_messages("1\n");
        let mut consumer =
            shell.command(&format!("consume t --group g --exec {script}")).spawn().unwrap();
        wait_until(|| shell.read("pids").ends_with('\n'));
        assert!(!shell.read("pids").split_whitespace().any(is_gone));
        // The test itself may have been started under `nohup`, and then SIGHUP is ignored.
        let is_ignored = shell.script(&format!("kill {signal} $$; true")).succeeded;
        let signal = if is_ignored { "-KILL" } else { signal };
        Command::new("kill").args([signal, &consumer.id().to_string()]).status().unwrap();
        assert!(!consumer.wait().unwrap().success());
        wait_until(|| shell.read("pids").split_whitespace().all(is_gone));
    }
}

#[test]
fn what_a_finished_command_left_in_the_background_lives_on() {
    let shell = with_messages("1\n");
    let wait = "(until test -e go; do sleep 0.1; done; echo late >late) >/dev/null 2>&1 &";
    shell.run(&format!("consume t --group g --max 1 --exec {wait}")).ok();
    std::fs::write(shell.folder.path().join("go"), "").unwrap();
    wait_until(|| shell.read("late") == "late\n");
}

#[test]
fn what_a_failed_command_left_in_the_background_is_killed() {
    let shell = with_messages("1\n");
    shell
        .run("consume t --group g --max 1 --attempts 1 --exec sleep 600 & echo $! >pid; false")
        .ok();
    wait_until(|| is_gone(shell.read("pid").trim()));
}

#[test]
fn a_host_that_cannot_start_a_command_costs_no_attempt() {
    for (path, complaint) in [("/nonexistent", "cannot run `sh`"), ("/usr/bin:/bin", "not found")] {
        let shell = with_messages("1\n");
        let mut command = shell.command("consume t --group g --attempts 1 --exec no-such-program");
        let log = std::fs::File::create(shell.folder.path().join("log")).unwrap();
        let mut consumer = command.env("PATH", path).stderr(log).spawn().unwrap();
        wait_until(|| shell.read("log").contains(complaint));
        Command::new("kill").arg(consumer.id().to_string()).status().unwrap();
        assert!(consumer.wait().unwrap().success());
        assert_eq!(first_attempt(&shell), "1\n");
    }
}

pub fn first_attempt(shell: &Shell) -> String {
    assert_eq!(shell.dead_letters("").len(), 0);
    shell.run("consume t --group g --max 1 --exec echo $FERRYBUS_ATTEMPT").ok()
}

#[test]
fn a_supervisor_that_signals_the_command_too_costs_no_attempt() {
    let shell = with_messages("1\n");
    shell.run("consume t --group g --attempts 1 --exec kill $PPID $$").ok();
    assert_eq!(first_attempt(&shell), "1\n");
}
