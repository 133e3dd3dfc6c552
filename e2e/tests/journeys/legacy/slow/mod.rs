mod backups;
mod deployment;
mod lock;
mod objects;
mod scope;
