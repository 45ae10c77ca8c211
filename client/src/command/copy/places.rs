//! The sources and the destination of `cp` or `mv`, and where each source goes.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::ensure;

use crate::local::is_pipe;
use crate::place::Place;

pub struct Places {
    pub sources: Vec<Place>,
    pub destination: Place,
}

pub fn is_stream(place: &Place) -> bool {
    match place {
        Place::File(path) => is_pipe(path),
        Place::Standard => true,
        Place::Object(_) | Place::Export { .. } => false,
    }
}

pub fn is_export(place: &Place) -> bool {
    matches!(place, Place::Export { .. })
}

impl Places {
    pub fn parse(sources: &[PathBuf], destination: &Path, is_recursive: bool) -> anyhow::Result<Self> {
        let mut places = Self {
            sources: Vec::new(),
            destination: Place::parse(destination)?,
        };
        for argument in sources {
            let source = Place::parse(argument)?;
            if let Place::Object(object) = &source
                && !is_recursive
            {
                object.require_key()?;
            }
            places.sources.push(source);
        }
        Ok(places)
    }

    pub fn any(&self, is_of_kind: fn(&Place) -> bool) -> bool {
        self.sources.iter().any(is_of_kind) || is_of_kind(&self.destination)
    }

    pub fn has_several_sources(&self) -> bool {
        self.sources.len() > 1
    }

    /// Where a source goes if it is one file.
    pub fn destination_of_file(&self, source: &Place) -> anyhow::Result<Place> {
        if self.has_several_sources() || self.destination.is_folder() {
            return Ok(self.destination.child(source.own_name()?));
        }
        Ok(self.destination.clone())
    }

    /// Where the contents of a source go if it is a folder.
    pub fn destination_of_folder(&self, source: &Place) -> anyhow::Result<Place> {
        if self.has_several_sources() {
            return self.destination_of_file(source);
        }
        Ok(self.destination.clone())
    }

    /// Refuses sources that would overwrite one another, or where one lies in the destination of another.
    pub fn require_independence(&self) -> anyhow::Result<()> {
        if !self.has_several_sources() {
            return Ok(());
        }
        let mut names = HashSet::new();
        for source in &self.sources {
            let name = source.own_name()?;
            ensure!(names.insert(name), "two sources have the name {name:?}");
        }
        for source in &self.sources {
            if let (Place::Object(source), Place::Object(destination)) = (source, &self.destination) {
                let folder = destination.child("");
                let top = folder.name_of(source).and_then(|name| name.split('/').next());
                let is_overwritten = top.is_some_and(|top| names.contains(top));
                let holds_destination = source.child("").name_of(&folder).is_some();
                ensure!(
                    !is_overwritten && !holds_destination,
                    "{source} overlaps the destination; give it alone"
                );
            }
        }
        Ok(())
    }
}
