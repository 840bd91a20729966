//! A shim that answers every call and runs nothing. What a pod or an exec costs with it is
//! containerd's own share, which no shim can save.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::SystemTime;

use containerd_shim_protos::api;
use protobuf::Message;
use ttrpc::proto::{MESSAGE_HEADER_LENGTH, MessageHeader};

/// By exec id, which is empty for init.
type Processes = BTreeMap<String, Process>;

#[derive(Default)]
struct Process {
    status: api::Status,
    /// containerd waits until its fifos have had a writer, and that has left.
    outputs: Vec<File>,
    /// The streams of the Wait calls that have no answer yet.
    waiters: Vec<u32>,
}

fn main() {
    if std::env::args().next_back().as_deref() != Some("start") {
        // An empty message is a valid reply to `delete`.
        return;
    }
    let socket = format!("/run/floor-{}.sock", std::process::id());
    let listener = UnixListener::bind(&socket).unwrap();
    println!("unix://{socket}");
    nix::unistd::daemon(true, false).unwrap();
    let (containerd, _) = listener.accept().unwrap();
    fs::remove_file(socket).unwrap();
    serve(&containerd);
}

fn serve(mut containerd: &UnixStream) {
    let (mut processes, mut header) = (Processes::new(), [0; MESSAGE_HEADER_LENGTH]);
    while containerd.read_exact(&mut header).is_ok() {
        let header = MessageHeader::from(header);
        let mut body = vec![0; header.length as usize];
        containerd.read_exact(&mut body).unwrap();
        let call = ttrpc::Request::parse_from_bytes(&body).unwrap();
        if let Some(payload) = answer(&mut processes, &call, header.stream_id) {
            reply(containerd, header.stream_id, payload);
        }
        for process in processes.values_mut().filter(|it| it.status == api::Status::STOPPED) {
            process.outputs.clear();
            for stream in process.waiters.drain(..) {
                // CRI takes a process without this time for one that still runs.
                let exited_at = Some(SystemTime::now().into()).into();
                let exit = api::WaitResponse { exited_at, ..Default::default() };
                reply(containerd, stream, exit.write_to_bytes().unwrap());
            }
        }
    }
}

/// `None` for a Wait, which is answered once its process has stopped.
fn answer(processes: &mut Processes, call: &ttrpc::Request, stream: u32) -> Option<Vec<u8>> {
    let (pid, payload) = (std::process::id(), &call.payload[..]);
    // Start, State, Wait, Kill and Delete name their process in the same two fields.
    let exec_id = || api::StateRequest::parse_from_bytes(payload).unwrap().exec_id;
    let encoded = match call.method.as_str() {
        "Create" => {
            let request = api::CreateTaskRequest::parse_from_bytes(payload).unwrap();
            processes.insert(String::new(), Process::new([request.stdout, request.stderr]));
            api::CreateTaskResponse { pid, ..Default::default() }.write_to_bytes()
        }
        "Exec" => {
            let request = api::ExecProcessRequest::parse_from_bytes(payload).unwrap();
            processes.insert(request.exec_id, Process::new([request.stdout, request.stderr]));
            Ok(Vec::new())
        }
        "Start" => {
            let id = exec_id();
            let status = if id.is_empty() { api::Status::RUNNING } else { api::Status::STOPPED };
            processes.entry(id).or_default().status = status;
            api::StartResponse { pid, ..Default::default() }.write_to_bytes()
        }
        "State" => {
            let status = processes.get(&exec_id()).map_or(api::Status::STOPPED, |it| it.status);
            api::StateResponse { pid, status: status.into(), ..Default::default() }.write_to_bytes()
        }
        "Wait" => {
            processes.entry(exec_id()).or_default().waiters.push(stream);
            return None;
        }
        "Kill" => {
            processes.entry(exec_id()).or_default().status = api::Status::STOPPED;
            Ok(Vec::new())
        }
        "Delete" => {
            processes.remove(&exec_id());
            Ok(Vec::new())
        }
        "Connect" => api::ConnectResponse { shim_pid: pid, task_pid: pid, ..Default::default() }
            .write_to_bytes(),
        _ => Ok(Vec::new()),
    };
    Some(encoded.unwrap())
}

fn reply(mut containerd: &UnixStream, stream: u32, payload: Vec<u8>) {
    let body = ttrpc::Response { payload, ..Default::default() }.write_to_bytes().unwrap();
    let header = Vec::from(MessageHeader::new_response(stream, body.len() as u32));
    containerd.write_all(&[header, body].concat()).unwrap();
}

impl Process {
    fn new(fifos: [String; 2]) -> Self {
        // It waits for containerd to open its end, or that would miss the close.
        let open = |path| File::options().write(true).open(path).unwrap();
        let outputs = fifos.iter().filter(|path| !path.is_empty()).map(open).collect();
        Self { status: api::Status::CREATED, outputs, waiters: Vec::new() }
    }
}
