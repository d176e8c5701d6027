# scripts/build-llama has CMake read this at the start of llama.cpp's project, to halve the build.

# llama-cpp-python forces this on in the cache, which a plain variable hides. slotwise never loads it.
set(LLAMA_BUILD_COMMON OFF)

function(slotwise_optimise_what_is_hot)
    # Most of libllama runs only when a model loads. All arithmetic is in ggml, which keeps -O3.
    target_compile_options(llama PRIVATE -O1)
    set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 48)
    set_source_files_properties(
        src/llama-batch.cpp src/llama-context.cpp src/llama-graph.cpp src/llama-kv-cache.cpp
        src/llama-vocab.cpp src/unicode.cpp
        TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O2
    )
    set_source_files_properties(
        src/unicode-data.cpp TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O0
    )
endfunction()

# The target does not exist yet.
cmake_language(DEFER CALL slotwise_optimise_what_is_hot)
