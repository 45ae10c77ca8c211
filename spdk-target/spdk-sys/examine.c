/* Stands between the bdev layer and the modules that claim a new bdev because of its contents. */
#include "shim.h"

#include <spdk/bdev_module.h>

struct examiner {
	struct spdk_bdev_module *module;
	void (*examine)(struct spdk_bdev *bdev);
};

static struct examiner g_raid, g_lvol, g_gpt;
static bool (*g_is_shielded)(const char *name);
static bool (*g_before_raid)(const char *name);

/* Returns whether the bdev has been passed over. */
static bool pass_over(const struct examiner *examiner, struct spdk_bdev *bdev)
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
	if (!pass_over(&g_raid, bdev) && !g_before_raid(bdev->name)) {
		g_raid.examine(bdev);
	}
}

static void examine_lvol(struct spdk_bdev *bdev)
{
	if (!pass_over(&g_lvol, bdev)) {
		g_lvol.examine(bdev);
	}
}

static void examine_gpt(struct spdk_bdev *bdev)
{
	if (!pass_over(&g_gpt, bdev)) {
		g_gpt.examine(bdev);
	}
}

static void wrap(struct examiner *examiner, const char *name, void (*wrapper)(struct spdk_bdev *bdev))
{
	struct spdk_bdev_module *module = spdk_bdev_module_list_find(name);

	if (module != NULL && module->examine_disk != NULL) {
		*examiner = (struct examiner){.module = module, .examine = module->examine_disk};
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
