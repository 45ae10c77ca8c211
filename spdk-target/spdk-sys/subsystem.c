/* Adding subsystems to SPDK. Their records are never freed, since SPDK keeps them until the process ends. */
#include "versions.h"

#if FALLBACK
#include <spdk_internal/event.h>
#else
#include <spdk/init.h>
#endif

#if !FALLBACK && VERSION < 2605
/* These are exported, but their header is not installed. */
struct spdk_subsystem {
	const char *name;
	void (*init)(void);
	void (*fini)(void);
	void (*write_config_json)(struct spdk_json_write_ctx *w);
	TAILQ_ENTRY(spdk_subsystem) tailq;
};
struct spdk_subsystem_depend {
	const char *name;
	const char *depends_on;
	TAILQ_ENTRY(spdk_subsystem_depend) tailq;
};
void spdk_add_subsystem(struct spdk_subsystem *subsystem);
void spdk_add_subsystem_depend(struct spdk_subsystem_depend *depend);
#endif

void kantele_subsystem_add(const char *name, void (*init)(void), void (*fini)(void),
			   void (*write_config)(struct spdk_json_write_ctx *))
{
	struct spdk_subsystem *subsystem = calloc(1, sizeof(*subsystem));

	if (subsystem == NULL) {
		abort();
	}
	subsystem->name = name;
	subsystem->init = init;
	subsystem->fini = fini;
	subsystem->write_config_json = write_config;
	spdk_add_subsystem(subsystem);
}

void kantele_subsystem_order(const char *later, const char *earlier)
{
	struct spdk_subsystem_depend *dependency = calloc(1, sizeof(*dependency));

	if (dependency == NULL) {
		abort();
	}
	dependency->name = later;
	dependency->depends_on = earlier;
	spdk_add_subsystem_depend(dependency);
}
