# Notices when a file that a bundle was compiled from has been replaced.
#
# Make and Ninja only notice a file that is newer than its output, but `cp -p`, unzip and rsync keep
# a file's old date. So the status of each file is kept in `record` and compared before every build.
# glowbridgeConfig.cmake includes this file for its functions, and builds run it as a script:
#
#   cmake -Drecord=FILE -Daction=start -Dinputs=FILES -P watch.cmake    before a compile
#   cmake -Drecord=FILE -Daction=finish -Ddepfile=FILE -P watch.cmake   after it
#   cmake -Drecord=FILE -Daction=check [-Dbuild=DIR] -P watch.cmake     before every build
cmake_policy(VERSION 3.18...4.0)

# Gives a line for each file that exists. It holds the inode's change time, which no copy can keep.
function(_glowbridge_status variable)
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env TZ=UTC stat -L -c "%s %y %z|%n" ${ARGN}
                  OUTPUT_VARIABLE status ERROR_QUIET)
  set(${variable} "${status}" PARENT_SCOPE)
endfunction()

# Gives the files that the last compile read, which it listed in `depfile`.
function(_glowbridge_files_read variable)
  set(rules "")
  if(EXISTS "${depfile}")
    # After the first rule, each file has an empty rule on a line of its own.
    file(READ "${depfile}" rules)
    string(FIND "${rules}" "\n\n" start)
    string(SUBSTRING "${rules}" ${start} -1 rules)
    string(STRIP "${rules}" rules)
    string(REGEX REPLACE "\\\\([ #])" "\\1" rules "${rules}")
    string(REPLACE "$$" "$" rules "${rules}\n")
    string(REPLACE ":\n" ";" rules "${rules}")
  endif()
  set(${variable} ${rules} PARENT_SCOPE)
endfunction()

if(NOT CMAKE_SCRIPT_MODE_FILE STREQUAL CMAKE_CURRENT_LIST_FILE)
  return()
elseif(action STREQUAL "start")
  _glowbridge_status(status ${inputs})
  file(WRITE "${record}" "${status}")
elseif(action STREQUAL "finish")
  _glowbridge_files_read(files)
  _glowbridge_status(status ${files})
  file(APPEND "${record}" "${status}")
else()
  if(build)
    file(LOCK "${build}/CMakeFiles/glowbridge.lock")  # Only one check at a time may reconfigure.
  endif()
  file(TOUCH "${record}")
  file(READ "${record}" recorded)
  string(REGEX REPLACE "[^|]*\\|([^\n]*)\n" "\\1;" files "${recorded}")
  _glowbridge_status(status ${files})
  if(status STREQUAL recorded AND EXISTS "${record}.changed")
    return()
  endif()
  file(TOUCH "${record}.changed")
  if(build)
    execute_process(COMMAND "${CMAKE_COMMAND}" "${build}" RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "A model has changed, and configuring again failed; the reason is above.")
    endif()
  endif()
endif()
