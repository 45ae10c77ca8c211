/* Stands between the bdev layer and the modules that claim a new bdev because of its contents. */
#include "shim.h"

#include <spdk/bdev_module.h>

/* A module, and its own examine_disk, which one of ours has replaced. */
struct examiner {
	struct spdk_bdev_module *module;
	void (*examine)(struct spdk_bdev *bdev);
};

static struct examiner g_raid;
static struct examiner g_lvol;
static struct examiner g_gpt;
static bool (*g_is_shielded)(const char *name);
static bool (*g_before_raid)(const char *name);

/* Ends a module's examination of a bdev at once if the bdev is shielded, and returns whether it was. */
static bool skip_if_shielded(const struct examiner *examiner, struct spdk_bdev *bdev)
{
	bool is_shielded = g_is_shielded(bdev->name);

	if (is_shielded) {
		spdk_bdev_module_examine_done(examiner->module);
	}
	return is_shielded;
}

void kantele_raid_examine(struct spdk_bdev *bdev)
{
	g_raid.examine(bdev);
}

static void examine_raid(struct spdk_bdev *bdev)
{
	if (skip_if_shielded(&g_raid, bdev)) {
		return;
	}
	bool is_put_off = g_before_raid(bdev->name);
	if (!is_put_off) {
		g_raid.examine(bdev);
	}
}

static void examine_lvol(struct spdk_bdev *bdev)
{
	if (!skip_if_shielded(&g_lvol, bdev)) {
		g_lvol.examine(bdev);
	}
}

static void examine_gpt(struct spdk_bdev *bdev)
{
	if (!skip_if_shielded(&g_gpt, bdev)) {
		g_gpt.examine(bdev);
	}
}

/* Replaces a module's examine_disk, if this SPDK has the module. */
static void wrap(struct examiner *examiner, const char *name, void (*wrapper)(struct spdk_bdev *bdev))
{
	struct spdk_bdev_module *module = spdk_bdev_module_list_find(name);

	if (module != NULL && module->examine_disk != NULL) {
		examiner->module = module;
		examiner->examine = module->examine_disk;
		module->examine_disk = wrapper;
	}
}

void kantele_examine_hook(bool (*is_shielded)(const char *name), bool (*before_raid)(const char *name))
{
	g_is_shielded = is_shielded;
	g_before_raid = before_raid;
	wrap(&g_raid, "raid", examine_raid);
	wrap(&g_lvol, "lvol", examine_lvol);
	wrap(&g_gpt, "gpt", examine_gpt);
}
