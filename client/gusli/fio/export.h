/* Opening the export that one of fio's files names, and checking that the job fits it. */
#ifndef KANTELE_FIO_EXPORT_H
#define KANTELE_FIO_EXPORT_H

#include <fio.h>
#include <kantele_gusli.h>

/* Prints the message, and fails the job with the errno value. */
void fail_job(struct thread_data *td, int error, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Opens a session on the file's export, or fails the job and returns NULL. */
kantele_device *open_export(struct thread_data *td, const struct fio_file *file);

#endif
