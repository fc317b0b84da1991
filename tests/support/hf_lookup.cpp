// Does what -hf REPO:TAG does before it loads a model, and prints the names of the files that it
// picked. Without an argument, prints what --cache-list shows.

#include "common.h"
#include "download.h"
#include "log.h"

#include <cstdio>
#include <cstdlib>

static void fetch(const char * role, const hf_cache::hf_file & file, const common_download_opts & options) {
    if (file.path.empty()) {
        return;
    }
    common_download_run_tasks({common_download_task(file, options)});
    hf_cache::finalize_file(file, nullptr);
    printf("\n%s\t%s\n", role, file.path.c_str());
}

int main(int argc, char ** argv) {
    common_log_set_verbosity_thold(LOG_LEVEL_ERROR);
    if (argc < 2) {
        for (const auto & model : common_list_cached_models()) {
            printf("cached\t%s\n", model.to_string().c_str());
        }
        return 0;
    }
    common_params_model model;
    model.hf_repo = argv[1];
    common_download_opts options;
    options.download_mmproj = true;
    if (const char * token = getenv("HF_TOKEN")) {
        options.bearer_token = token;
    }
    const auto plan = common_download_get_hf_plan(model, options);
    for (const auto & part : plan.model_files) {
        fetch("model", part, options);
    }
    fetch("projector", plan.mmproj, options);
    return 0;
}
