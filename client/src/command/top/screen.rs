//! The live screen of `top`, and its keys.
//!
//! Invariants:
//! - A session is ended only by `y`, pressed right after the `k` that asked about that session.

use std::ops::ControlFlow;
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{PrintStyledContent, Stylize};
use crossterm::{cursor, execute, queue, terminal};

use super::sample::{RpcSocket, Sample};
use super::view::{Line, view};

const KEY_HELP: &str = "up, down: choose a session   k: end it   q: quit";
/// The screen takes no more samples than one in this time, whatever the interval.
const INTERVAL_MIN: Duration = Duration::from_millis(50);

struct Screen {
    lines: Vec<Line>,
    /// The id of the session whose line is highlighted.
    chosen_session: Option<u64>,
    /// The id of the session that the status line asks about.
    session_to_end: Option<u64>,
    /// The text of the bottom line.
    status: String,
}

impl Screen {
    fn is_chosen(&self, line: &Line) -> bool {
        line.session.is_some() && line.session == self.chosen_session
    }

    fn draw(&self) -> std::io::Result<()> {
        let (columns, rows) = terminal::size()?;
        let clipped = |text: &str| -> String { text.chars().take(columns.into()).collect() };
        let status_row = rows.saturating_sub(1);
        // The view scrolls just far enough to show the chosen line.
        let first_shown = match self.lines.iter().position(|line| self.is_chosen(line)) {
            Some(chosen) => (chosen + 1).saturating_sub(status_row.into()),
            None => 0,
        };

        let mut output = std::io::stdout().lock();
        queue!(output, terminal::Clear(terminal::ClearType::All))?;
        for (row, line) in (0..status_row).zip(&self.lines[first_shown..]) {
            let mut text = clipped(&line.text).stylize();
            if self.is_chosen(line) {
                text = text.reverse();
            }
            queue!(output, cursor::MoveTo(0, row), PrintStyledContent(text))?;
        }
        let status = clipped(&self.status).bold();
        execute!(output, cursor::MoveTo(0, status_row), PrintStyledContent(status))
    }

    fn sessions(&self) -> impl Iterator<Item = u64> {
        self.lines.iter().filter_map(|line| line.session)
    }

    /// Chooses the session with the next higher id, or the first if none is chosen.
    fn choose_next(&mut self) {
        let is_later = |id: &u64| self.chosen_session.is_none_or(|chosen| *id > chosen);
        if let Some(next) = self.sessions().filter(is_later).min() {
            self.chosen_session = Some(next);
        }
    }

    /// Chooses the session with the next lower id, or the last if none is chosen.
    fn choose_previous(&mut self) {
        let is_earlier = |id: &u64| self.chosen_session.is_none_or(|chosen| *id < chosen);
        if let Some(previous) = self.sessions().filter(is_earlier).max() {
            self.chosen_session = Some(previous);
        }
    }

    /// Acts on a key. Breaks if the key ends the program.
    fn handle_key(&mut self, key: KeyEvent, target: &RpcSocket<'_>) -> ControlFlow<()> {
        // Any key withdraws the question, and clears the last message.
        let asked_about = self.session_to_end.take();
        self.status = KEY_HELP.into();
        match key.code {
            KeyCode::Char('q') => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return ControlFlow::Break(()),
            KeyCode::Down => self.choose_next(),
            KeyCode::Up => self.choose_previous(),
            KeyCode::Char('k') => self.ask_to_end_chosen_session(),
            KeyCode::Char('y') => {
                if let Some(id) = asked_about {
                    self.end_session(id, target);
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn ask_to_end_chosen_session(&mut self) {
        if let Some(id) = self.chosen_session {
            self.session_to_end = Some(id);
            self.status = format!("End session {id}? y: yes");
        }
    }

    fn end_session(&mut self, id: u64, target: &RpcSocket<'_>) {
        assert_eq!(self.chosen_session, Some(id));
        self.status = match target.end_session(id) {
            Ok(()) => format!("Session {id} has ended"),
            Err(error) => error.to_string(),
        };
    }
}

/// Draws the screen after each sample and each key, until the user quits.
fn interact(target: &RpcSocket<'_>, interval: Duration, first: Sample) -> anyhow::Result<()> {
    let mut screen = Screen {
        lines: view(&first, &first),
        chosen_session: None,
        session_to_end: None,
        status: KEY_HELP.into(),
    };
    let mut latest = first;
    loop {
        screen.draw()?;
        let until_next_sample = interval.max(INTERVAL_MIN).saturating_sub(latest.time.elapsed());
        let has_event = event::poll(until_next_sample)?;
        if !has_event {
            let next = target.sample()?;
            screen.lines = view(&latest, &next);
            latest = next;
        } else if let Event::Key(key) = event::read()?
            && screen.handle_key(key, target).is_break()
        {
            return Ok(());
        }
    }
}

/// Takes over the terminal for the live screen, and gives it back as it was, even after a failure.
pub fn show_live(target: &RpcSocket<'_>, interval: Duration, first: Sample) -> anyhow::Result<()> {
    let mut output = std::io::stdout();
    terminal::enable_raw_mode()?;
    execute!(output, terminal::EnterAlternateScreen, cursor::Hide)?;
    let outcome = interact(target, interval, first);
    execute!(output, cursor::Show, terminal::LeaveAlternateScreen)?;
    terminal::disable_raw_mode()?;
    outcome
}
