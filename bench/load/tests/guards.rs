//! The load against servers that misbehave, and against the bare server.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_kantele-load");
const EMPTY_SUCCESS: &str = "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

/// A request's first line, and its body.
type Received = (String, Vec<u8>);

/// Runs `kantele-load http`, and returns its figures or its error.
fn load(address: &str, arguments: &str) -> Result<Value, String> {
    let mut command = Command::new(PROGRAM);
    command.args(["http", "--prefix", "/bucket/", "--address", address]);
    let output = command.args(arguments.split(' ')).output().unwrap();
    if output.status.success() {
        Ok(serde_json::from_slice(&output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

fn receive(stream: &mut impl BufRead) -> Option<Received> {
    let lines = stream.lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |text| text.parse().unwrap())];
    Read::read_exact(stream, &mut body).ok()?;
    Some((head.into_iter().next()?, body))
}

/// Serves one connection with `answer`, which gets each request's number, and hangs up after `answers_max`.
fn server(
    answers_max: usize,
    answer: impl Fn(usize) -> String + Send + 'static,
) -> (String, JoinHandle<Vec<Received>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let thread = thread::spawn(move || {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let mut requests = Vec::new();
        while requests.len() < answers_max
            && let Some(request) = receive(&mut stream)
        {
            stream.get_mut().write_all(answer(requests.len()).as_bytes()).unwrap();
            requests.push(request);
        }
        requests
    });
    (address, thread)
}

#[test]
fn a_wrong_answer_ends_the_run() {
    let good = "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody";
    let cases = [
        ("HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nbod", "cut short"),
        ("HTTP/1.1 200 OK\r\ncontent-le", "cut short"),
        ("HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nbod", "length is not 4"),
        ("HTTP/1.1 200 OK\r\n\r\nbody", "length is not 4"),
        ("HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nbodies", "longer than"),
        ("HTTP/1.1 503 Slow Down\r\ncontent-length: 4\r\n\r\nbody", "not 200"),
    ];
    for (wrong, complaint) in cases {
        let (address, _thread) = server(3, move |number| if number < 2 { good } else { wrong }.into());
        let error = load(&address, "get --size 4 --connections 1 --seconds 60").unwrap_err();
        assert!(error.contains(complaint), "{wrong:?} gave {error}");
    }
}

#[test]
fn puts_repeat_no_key_and_no_body_even_between_runs() {
    let mut requests = Vec::new();
    for _ in 0..2 {
        let (address, thread) = server(usize::MAX, |_| EMPTY_SUCCESS.into());
        let figures = load(&address, "put --connections 1 --requests-max 200 --seconds 60").unwrap();
        assert_eq!(figures["http_requests"], 200);
        assert_eq!(figures["requests"], 199);
        requests.extend(thread.join().unwrap());
    }
    let (lines, bodies): (HashSet<_>, HashSet<_>) = requests.into_iter().unzip();
    assert_eq!(lines.len(), 400);
    assert_eq!(bodies.len(), 400);
}

#[test]
fn a_stall_counts_against_every_request_that_was_due_during_it() {
    let (address, _thread) = server(usize::MAX, |number| {
        if number == 1 {
            thread::sleep(Duration::from_millis(600));
        }
        EMPTY_SUCCESS.into()
    });
    let figures = load(&address, "get --size 0 --connections 1 --rate 500 --seconds 0.4").unwrap();
    // A closed loop would have made one request. All 200 were due at least 200 ms before the stall's end.
    assert!((170..230).contains(&figures["requests"].as_u64().unwrap()), "{figures}");
    assert!(figures["latency_us"]["median"].as_f64().unwrap() > 300e3, "{figures}");
    assert!(figures["latency_us"]["max"].as_f64().unwrap() >= 600e3, "{figures}");
}

#[test]
fn the_bare_server_moves_whole_bodies_both_ways() {
    let mut command = Command::new(PROGRAM);
    command.args(["serve", "--size", "5000000", "--objects", "3"]);
    let mut bare = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(bare.stdout.take().unwrap())
        .read_line(&mut line)
        .unwrap();
    let greeting: Value = serde_json::from_str(&line).unwrap();

    let results = ["get", "put"].map(|work| {
        let arguments = format!("{work} --size 5000000 --connections 4 --requests-max 20 --seconds 60");
        load(greeting["address"].as_str().unwrap(), &arguments)
    });
    bare.kill().unwrap();
    bare.wait().unwrap();
    for result in results {
        assert_eq!(result.unwrap()["requests"], 16);
    }
}
